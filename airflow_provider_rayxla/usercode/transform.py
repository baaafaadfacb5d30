"""The user's transform as a function of one batch."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from airflow_provider_rayxla.protocol.dataset import Preparation
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.states import decode_state
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode


def load_transform(
    storage: Storage, preparation: Preparation, code: ArchivedCode | None = None
) -> Callable[[Any], Any] | None:
    building.import_all(preparation.imports, code)
    function, uri = preparation.transform, preparation.state_uri
    if function is None:
        return None
    found = building.resolve(function.reference, "transform", code)
    state = {"state": decode_state(storage.read(uri), uri)} if uri else {}
    if not inspect.isclass(found):
        return partial(found, **building.keywords_for(found, {**function.kwargs, **state}, "transform_kwargs", 1))
    # A class gets the state where it asks for it: once when it is built, or with every batch.
    at_start = state if "state" in inspect.signature(found).parameters else {}
    instance: Any = found(**building.keywords_for(found, {**function.kwargs, **at_start}, "transform_kwargs"))
    return partial(instance, **building.keywords_for(instance, {} if at_start else state, "the state", 1))
