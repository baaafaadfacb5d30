"""Building a model from a checkpoint. It imports torch only once it is called."""

from __future__ import annotations

import pickle
import tempfile
import types
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import FormatError
from airflow_provider_rayxla.protocol.model import ObjectArgument
from airflow_provider_rayxla.store import node_cache, object_arguments
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.archived_code import archived_code

# What schedulers and callbacks keep in their state, beside torch's own types.
_PLAIN_DATA = {
    *(
        "collections.OrderedDict",
        "collections.Counter",
        "__builtin__.set",
        "_codecs.encode",
        "numpy.dtype",
        "numpy.ndarray",
    ),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
}


def read_tensors(path: Path, suffix: str) -> Any:
    import torch

    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def read_checkpoint(path: Path, uri: str) -> Json:
    """A Lightning file as a dict. Objects of classes that torch does not trust are refused, never run."""
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        content = _read_with_stand_ins(path, uri)
    except (RuntimeError, EOFError, OSError) as error:
        raise FormatError(f"{uri} is not a Lightning checkpoint: {str(error).partition('. ')[0]}") from None
    if not isinstance(content, dict) or "state_dict" not in content:
        raise FormatError(f"{uri} is not a Lightning checkpoint: it has no 'state_dict'.")
    return content


def _read_with_stand_ins(path: Path, uri: str) -> Any:
    """Stock checkpoints often hold arbitrary objects among their hyperparameters, which training does not need."""
    import torch

    class StandIn(dict[Any, Any]):
        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

        def __setstate__(self, state: Any) -> None: ...

        def __call__(self, *args: Any) -> StandIn:
            return self

        def append(self, item: Any) -> None: ...

        def extend(self, items: Any) -> None: ...

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            # A list of what is allowed, not of what is not: pickle knows one object under several names.
            path = f"{module}.{name}"
            trusted = path in _PLAIN_DATA or (module.partition(".")[0] == "torch" and path not in untrusted)
            return super().find_class(module, name) if trusted else StandIn

    try:
        untrusted = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        reader = types.SimpleNamespace(__name__="stand_ins", Unpickler=Unpickler)
        return torch.load(path, map_location="cpu", weights_only=False, pickle_module=reader)
    except (pickle.UnpicklingError, ValueError, RuntimeError) as error:
        raise FormatError(f"{uri} is not a Lightning checkpoint that can be read safely: {error}") from None


def _fetch_argument(storage: Storage, name: str, record: ObjectArgument, scratch: Path) -> Any:
    uri = record["uri"]

    def download(target: Path) -> None:
        entries = object_arguments.list_files(storage, uri)
        object_arguments.check_unchanged(
            name, record, object_arguments.fetch(storage, uri, target, entries) if entries else None
        )

    if uri.endswith("/"):
        return str(node_cache.made_once("folders", record["sha256"], download))
    download(scratch / f"argument-{name}")
    return object_arguments.decode(uri, scratch / f"argument-{name}", read_tensors)


def load_weights(model: Any, content: Json) -> Any:
    """As Lightning's `load_from_checkpoint` does it, for a model that is already built."""
    model.configure_model()
    model.on_load_checkpoint(content)
    model.load_state_dict(content["state_dict"], strict=model.strict_loading)
    return model


def load_model(checkpoint: Checkpoint) -> Any:
    metadata, storage = checkpoint.own_record(), checkpoint.storage
    code = archived_code(storage, metadata.code_uri) if metadata.code_uri else None
    with tempfile.TemporaryDirectory() as scratch:
        building.import_all(metadata.imports, code)
        objects = {
            name: _fetch_argument(storage, name, record, Path(scratch)) for name, record in metadata.object_args.items()
        }
        model = building.build(metadata.model, {**metadata.model_kwargs, **objects}, "model", code)
        content = read_checkpoint(checkpoint.download(Path(scratch, "model.ckpt")), checkpoint.uri)
        return load_weights(model, content).eval()
