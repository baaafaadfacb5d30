"""Reading torch's files without running anything in them: `torch.load(weights_only=True)` is the only reader.

Stock checkpoints often hold arbitrary objects among their hyperparameters, which training does not need. torch is
given an inert stand-in for each name that it does not trust.
"""

import argparse
import logging
import pickle
import threading
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import FormatError, name_some

# torch keeps one list of allowed names for the whole process.
_reading = threading.Lock()
TAG = "rayxla_type"


def read_tensors(path: Path, suffix: str) -> Any:
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    return _load(path, {})


def read_checkpoint(path: Path, uri: str) -> Json:
    """A Lightning file as a dict. Objects of classes that torch does not trust are left out, never built."""
    try:
        content = _load(path, {})
    except pickle.UnpicklingError:
        content = _read_with_stand_ins(path, uri)
    except (RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise FormatError(f"{uri} is not a Lightning checkpoint: {str(error).partition('. ')[0]}") from None
    if not isinstance(content, dict) or "state_dict" not in content:
        raise FormatError(f"{uri} is not a Lightning checkpoint: it has no 'state_dict'.")
    return _untagged(content) if TAG in content else content


def tagged(kind: str, data: Any) -> Json:
    """How a checkpoint of ours holds a NumPy array or a Namespace, neither of which torch reads safely."""
    return {TAG: kind, "data": data}


def _untagged(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_untagged, value))
    if type(value) is list:
        value[:] = map(_untagged, value)
    elif isinstance(value, dict):
        for key in value:
            value[key] = _untagged(value[key])
        if value.keys() == {TAG, "data"}:
            return value["data"].numpy() if value[TAG] == "array" else argparse.Namespace(**value["data"])
    return value


def _load(path: Path, allowed: dict[str, Any]) -> Any:
    import torch

    with _reading, torch.serialization.safe_globals([(value, name) for name, value in allowed.items()]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_with_stand_ins(path: Path, uri: str) -> Any:
    import torch

    from airflow_provider_rayxla.usercode import stand_ins

    try:
        with _reading:
            names = set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - set(stand_ins.PLAIN_DATA)
        content = _load_with(path, {name: stand_ins.for_class(name) for name in names})
    except MemoryError:
        raise
    except Exception as error:
        # torch wraps its reason in advice to switch the safe reader off.
        reason = error.__context__ if isinstance(error, pickle.UnpicklingError) and error.__context__ else error
        raise FormatError(
            f"{uri} is not a Lightning checkpoint that can be read safely: {str(reason).rstrip('.')}. If you trust it, "
            "load it yourself, remove what is neither a tensor nor a plain value, and save it again with torch.save."
        ) from None
    if names:
        logging.getLogger(__name__).warning("%s refers to code, which was left out: %s.", uri, name_some(names, 20))
    return content


def _load_with(path: Path, classes: dict[str, Any]) -> Any:
    from airflow_provider_rayxla.usercode import stand_ins

    while True:
        try:
            return _load(path, {**classes, **stand_ins.PLAIN_DATA})
        except pickle.UnpicklingError as error:
            # torch adds items to nothing but a true list, and only its refusal tells which classes need to be one.
            refused = [kind for kind in classes.values() if f"lists, but got {kind}" in str(error)]
            if not refused or refused[0].is_list:
                raise
            refused[0].is_list = True
