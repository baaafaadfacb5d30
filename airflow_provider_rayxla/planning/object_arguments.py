"""Staging `object_args`, and the NumPy arrays among `model_kwargs`, as files that the cluster can read."""

import io
from collections.abc import Mapping
from typing import Any

from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.model import ObjectArgument
from airflow_provider_rayxla.store.object_arguments import stage
from airflow_provider_rayxla.store.root import Store


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ == "ndarray" and not value.dtype.hasobject


def _store_array(store: Store, array: Any) -> str:
    import numpy as np

    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return store.put_bytes("uploads", buffer.getvalue(), ".npy")


def stage_arguments(inputs: Inputs) -> tuple[Json, dict[str, ObjectArgument]]:
    """Return the model's keywords in two groups: those sent as JSON, and those sent as files through the store."""
    store, model_kwargs = inputs.store, arguments.literal(inputs.given["model_kwargs"])
    arrays = {k: v for k, v in model_kwargs.items() if _is_array(v)} if isinstance(model_kwargs, Mapping) else {}
    plain = arguments.as_dict(
        "model_kwargs", {k: v for k, v in model_kwargs.items() if k not in arrays} if arrays else model_kwargs
    )
    uris = {
        name: arguments.as_uri(f"object_args[{name!r}]", value, "state_uri")
        for name, value in inputs.given.read("object_args", arguments.as_dict).items()
    }
    if twice := uris.keys() & {*plain, *arrays}:
        raise ConfigurationError(f"{min(twice)!r} is in both model_kwargs and object_args. Keep one.")
    uris |= {name: _store_array(store, array) for name, array in arrays.items()}
    return plain, {name: stage(store, inputs.environment.base, name, uri) for name, uri in uris.items()}
