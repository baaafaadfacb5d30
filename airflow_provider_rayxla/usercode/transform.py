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
    storage: Storage, preparation: Preparation, code: ArchivedCode | None = None, *, lenient: bool = False
) -> Callable[[Any], Any] | None:
    """The transform with its keywords and its state bound, or None if there is none.

    With `lenient`, keywords are converted as in releases before 0.3, for a model that one of those trained.
    """
    building.import_all(preparation.imports, code)
    function, uri = preparation.transform, preparation.state_uri
    if function is None:
        return None
    found = building.resolve(function.reference, "transform", code)
    state = {"state": decode_state(storage.read(uri), uri)} if uri else {}
    keywords = partial(building.keywords_for, found, function.kwargs, "transform_kwargs", lenient=lenient)
    if not inspect.isclass(found):
        return partial(found, **keywords(1, ready=state))
    # A class gets the state where it asks for it: once when it is built, or with every batch.
    at_start = state if "state" in inspect.signature(found).parameters else {}
    instance: Any = found(**keywords(ready=at_start))
    return partial(instance, **building.keywords_for(instance, {}, "the state", 1, ready={} if at_start else state))
