"""A fitted state: JSON values and NumPy arrays in one zip file, with no pickle in it."""

import io
import json
import zipfile
from typing import Any

from airflow_provider_rayxla.protocol.errors import DataError, FormatError
from airflow_provider_rayxla.store.root import FORMAT_VERSION, check_format

SUFFIX = ".state"
_ARRAY = "rayxla.array"


def _flatten(value: Any, where: str, arrays: list[Any]) -> Any:
    import numpy as np

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays.append(value)
        return {_ARRAY: len(arrays) - 1}
    if isinstance(value, list | tuple | np.ndarray):
        return [_flatten(item, f"{where}[{index}]", arrays) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        raise DataError(f"{where} is a {type(value).__name__}. A state holds only JSON values and NumPy arrays.")
    for key in value:
        if not isinstance(key, str):
            raise DataError(f"{where} has the key {key!r}, which JSON would turn into text. Use str keys.")
    return {key: _flatten(item, f"{where}[{key!r}]", arrays) for key, item in value.items()}


def encode_state(state: Any) -> bytes:
    """Equal states give equal bytes, so a refit that changes nothing keeps the cache."""
    import numpy as np

    arrays: list[Any] = []
    document = {"format": "rayxla.state", "format_version": FORMAT_VERSION, "state": _flatten(state, "state", arrays)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("state.json"), json.dumps(document))
        for index, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
    return buffer.getvalue()


def decode_state(data: bytes, uri: str) -> Any:
    def restore(value: dict[str, Any]) -> Any:
        if set(value) != {_ARRAY}:
            return value
        import numpy as np

        return np.load(io.BytesIO(archive.read(f"{value[_ARRAY]}.npy")), allow_pickle=False)

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            document = json.loads(archive.read("state.json"), object_hook=restore)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise FormatError(f"{uri} is damaged, or is not a fitted state: {error}") from None
    check_format(document, "state", uri)
    return document["state"]
