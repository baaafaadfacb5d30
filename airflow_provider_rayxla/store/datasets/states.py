"""A fitted state: JSON values, NumPy arrays and scikit-learn estimators in one zip file, with no pickle in it."""

import io
import json
import warnings
import zipfile
from typing import Any

from airflow_provider_rayxla.protocol.errors import DataError, FormatError
from airflow_provider_rayxla.store.datasets import estimators
from airflow_provider_rayxla.store.root import check_format

SUFFIX = ".state"
_ARRAY = "rayxla.array"
_ESTIMATOR = "rayxla.estimator"
# A state's name is a hash of its bytes. So it declares the oldest format that can hold it, and not the store's format,
# which would rename equal states with each release.
_PLAIN_FORMAT = 1
_ESTIMATORS_FORMAT = 2


def _sklearn_version() -> str:
    import sklearn  # type: ignore[import-untyped]

    return str(sklearn.__version__)


def _flatten(value: Any, where: str, arrays: list[Any], fitted: list[bytes]) -> Any:
    import numpy as np

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays.append(value)
        return {_ARRAY: len(arrays) - 1}
    if estimators.is_estimator(value):
        fitted.append(estimators.encode(value, where))
        return {_ESTIMATOR: len(fitted) - 1}
    if isinstance(value, list | tuple | np.ndarray):
        return [_flatten(item, f"{where}[{index}]", arrays, fitted) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        raise DataError(
            f"{where} is a {type(value).__name__}. "
            "A state holds only JSON values and NumPy arrays, and fitted scikit-learn estimators."
        )
    for key in value:
        if not isinstance(key, str):
            raise DataError(f"{where} has the key {key!r}, which JSON would turn into text. Use str keys.")
    return {key: _flatten(item, f"{where}[{key!r}]", arrays, fitted) for key, item in value.items()}


def encode_state(state: Any) -> bytes:
    """Equal states give equal bytes, so a refit that changes nothing keeps the cache."""
    import numpy as np

    arrays: list[Any] = []
    fitted: list[bytes] = []
    flat = _flatten(state, "state", arrays, fitted)
    document = {"format": "rayxla.state", "format_version": _PLAIN_FORMAT, "state": flat}
    if fitted:
        document |= {"format_version": _ESTIMATORS_FORMAT, "sklearn_version": _sklearn_version()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("state.json"), json.dumps(document))
        for index, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
        for index, data in enumerate(fitted):
            archive.writestr(zipfile.ZipInfo(f"{index}.skops"), data)
    return buffer.getvalue()


def decode_state(data: bytes, uri: str) -> Any:
    def restore(value: dict[str, Any]) -> Any:
        if set(value) == {_ESTIMATOR} and (name := f"{value[_ESTIMATOR]}.skops") in archive.namelist():
            return estimators.decode(archive.read(name), uri)
        if set(value) != {_ARRAY}:
            return value
        import numpy as np

        return np.load(io.BytesIO(archive.read(f"{value[_ARRAY]}.npy")), allow_pickle=False)

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            document = json.loads(archive.read("state.json"), object_hook=restore)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise FormatError(f"{uri} is damaged, or is not a fitted state: {error}") from None
    check_format(document, "state", uri, newest=_ESTIMATORS_FORMAT)
    if (then := document.get("sklearn_version")) and then != (now := _sklearn_version()):
        warnings.warn(
            f"{uri} was fitted with scikit-learn {then} and is loaded with {now}, which may give other results. "
            f"Install scikit-learn=={then}, or fit it again.",
            stacklevel=2,
        )
    return document["state"]
