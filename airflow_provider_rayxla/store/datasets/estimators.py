"""Storing the fitted scikit-learn estimators of a state. skops' format uses no pickle and loads only trusted types."""

import copy
import hashlib
import io
import json
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, FormatError, name_some

# The types that are trusted in addition to skops' own list, which has scikit-learn's estimators and NumPy's ufuncs.
# A stored file may call any of them with any arguments, so none may be able to do more than compute.
_TRUSTED = [
    *(f"builtins.{name}" for name in ("frozenset", "object", "range")),
    *(f"datetime.{name}" for name in ("date", "datetime")),
    *(f"numpy.{name}" for name in ("dtype", "number", "integer", "floating")),
    *(f"numpy.{name}" for name in ("clip", "max", "mean", "median", "min", "nan_to_num", "ravel", "round")),
    "pandas.api.typing.NAType",
    "pandas._libs.missing.NAType",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
    "scipy.interpolate._bsplines.BSpline",
    *(f"scipy.sparse._{form}.{form}_{kind}" for form in ("csr", "csc", "dia") for kind in ("array", "matrix")),
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.compose._column_transformer.make_column_selector",
    *(f"sklearn.feature_selection._mutual_info.mutual_info_{task}" for task in ("classif", "regression")),
    *(f"sklearn.feature_selection._univariate_selection.{name}" for name in ("chi2", "f_classif", "f_regression")),
    "sklearn.impute._iterative._ImputerTriplet",
    "sklearn.impute._iterative.IterativeImputer",
    *(f"sklearn.model_selection._split.{name}" for name in ("KFold", "StratifiedKFold")),
]
_WAY_OUT = (
    "Keep only scikit-learn's own estimators and NumPy's functions in the state, and call your own code in the "
    "transform, before or after them."
)


def is_estimator(value: Any) -> bool:
    # scikit-learn is optional and slow to import. If nothing has imported it, no value can be an estimator.
    base = sys.modules.get("sklearn.base")
    return base is not None and isinstance(value, base.BaseEstimator)


def _skops(subject: str) -> Any:
    try:
        # Importing skops reads every attribute of every loaded module, and Airflow warns about each deprecated one.
        with warnings.catch_warnings(action="ignore"):
            import skops.io
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"{subject} needs the packages skops and scikit-learn, and there is no module {error.name!r} here. "
            "Install airflow-provider-rayxla[sklearn], or for a job name both in runtime_env['pip']."
        ) from None
    return skops.io


def encode(estimator: Any, where: str) -> bytes:
    """Serialize an estimator, and refuse it if it would not load again unchanged. `where` is its place in the state."""
    subject = f"{where}, a {type(estimator).__name__},"
    skops = _skops(f"Storing {subject}")
    try:
        # skops cannot store a pandas Index, and to scikit-learn a list of the same columns means the same.
        lists = {id(index): index.tolist() for index in _indexes(estimator, set())}
        data = _canonical(skops.dumps(copy.deepcopy(estimator, lists) if lists else estimator))
        untrusted = sorted(set(skops.get_untrusted_types(data=data)) - set(_TRUSTED))
        if untrusted:
            raise ValueError(f"it holds {name_some(untrusted)}, which a state may not run")
        if _canonical(skops.dumps(skops.loads(data, trusted=_TRUSTED))) != data:
            raise ValueError("it would come back changed, as a dict does whose keys are not text or numbers")
    except MemoryError:
        raise
    except Exception as error:
        raise DataError(f"{subject} cannot be stored: {str(error).rstrip('.')}. {_WAY_OUT}") from None
    return data


def decode(data: bytes, uri: str) -> Any:
    skops = _skops(f"The estimator in {uri}")
    try:
        return skops.loads(data, trusted=_TRUSTED)
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise FormatError(
            f"{uri} holds an estimator that cannot be loaded safely: {cause}. "
            "Use the versions of scikit-learn and skops that fitted it, or fit it again."
        ) from None


def _indexes(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield every pandas Index within an estimator."""
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.Index):
        yield value
    elif (isinstance(value, list | tuple) or is_estimator(value)) and id(value) not in seen:
        seen.add(id(value))
        for item in vars(value).values() if is_estimator(value) else value:
            yield from _indexes(item, seen)


def _canonical(data: bytes) -> bytes:
    """Rewrite skops' file so that equal fits give equal bytes: no memory addresses or times, and sorted sets."""
    members: dict[str, bytes] = {}

    def normalize(node: dict[str, Any]) -> dict[str, Any]:
        loader = node.get("__loader__")
        if not isinstance(loader, str):
            return node
        del node["__id__"]
        node.pop("_skops_version", None)
        if "file" in node:
            content = source.read(node["file"])
            node["file"] = hashlib.sha256(content).hexdigest()[:32] + PurePath(node["file"]).suffix
            members[node["file"]] = content
        if loader == "SetNode":
            node["content"].sort(key=json.dumps)
        elif loader == "ConstructorFromReduceNode" and node["__class__"] == "frozenset":
            node["content"]["content"][0]["content"].sort(key=json.dumps)
        elif loader == "ObjectNode" and node["__class__"] == "NAType":
            # There is only one pandas.NA, and it takes no attributes.
            node.pop("content", None)
        elif loader == "DictNode" and "_stop_words_id" in node["content"]:
            # A text vectorizer stores a memory address here, to remember that it has checked its stop words.
            node["content"]["_stop_words_id"]["content"] = "0"
        return node

    with zipfile.ZipFile(io.BytesIO(data)) as source:
        members["schema.json"] = json.dumps(json.loads(source.read("schema.json"), object_hook=normalize)).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(members):
            archive.writestr(zipfile.ZipInfo(name), members[name])
    return buffer.getvalue()
