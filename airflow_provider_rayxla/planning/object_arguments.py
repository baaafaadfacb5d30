"""`object_args`, and the arrays among `model_kwargs`, as records of files that the cluster can read."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.object_arguments import stage
from airflow_provider_rayxla.store.root import Store


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ == "ndarray" and not value.dtype.hasobject


def _store_array(store: Store, array: Any) -> str:
    import numpy as np

    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return store.put_bytes("uploads", buffer.getvalue(), ".npy")


def stage_arguments(store: Store, base: Path, model_kwargs: Any, object_args: Any) -> tuple[Json, dict[str, Json]]:
    """The keywords that travel as JSON, and the records of those that travel through the object store."""
    model_kwargs, object_args = arguments.literal(model_kwargs), arguments.literal(object_args)
    arrays = {k: v for k, v in model_kwargs.items() if _is_array(v)} if isinstance(model_kwargs, Mapping) else {}
    plain = arguments.as_dict(
        "model_kwargs", {k: v for k, v in model_kwargs.items() if k not in arrays} if arrays else model_kwargs
    )
    uris = {
        name: arguments.as_uri(f"object_args[{name!r}]", value, "state_uri")
        for name, value in arguments.as_dict("object_args", object_args).items()
    }
    if twice := uris.keys() & {*plain, *arrays}:
        raise ConfigurationError(f"{min(twice)!r} is in both model_kwargs and object_args. Keep one.")
    uris |= {name: _store_array(store, array) for name, array in arrays.items()}
    return plain, {name: stage(store, base, name, uri) for name, uri in uris.items()}
