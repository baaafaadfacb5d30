"""Running the user's `fit` on the raw training rows, which gives the state that the transform needs."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray

from airflow_provider_rayxla.cluster.preprocess import exact_numbers
from airflow_provider_rayxla.cluster.preprocess.setup import Setup
from airflow_provider_rayxla.cluster.preprocess.workers import Workers
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.driver import say
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import WHOLE, Request, SourceFile
from airflow_provider_rayxla.protocol.errors import name_some
from airflow_provider_rayxla.store.datasets import states
from airflow_provider_rayxla.store.datasets.cache import Cache
from airflow_provider_rayxla.store.datasets.parts import upgrades
from airflow_provider_rayxla.usercode import building, packages


def state_is_current(cache: Cache, request: Request, raw: list[RawColumn]) -> bool:
    """Whether the request's cached state was fitted on these column types and with the installed packages."""
    recorded = cache.fitted_with(request, raw)
    if recorded and (changed := upgrades(recorded, packages.installed(recorded))):
        say(f"The state was fitted with other versions of {name_some(changed)}.")
        return False
    return recorded is not None


def fit_state(workers: Workers, cache: Cache, request: Request, setup: Setup) -> Request:
    """Call `fit` in the driver, store the state that it returns, and return the request with that state."""
    assert request.fit is not None
    workers.driver.update(phase="fitting", done=None, total=None)
    say(f"Fitting {request.fit.reference} on the training rows of {len(request.training_files)} files.")
    groups = workers.groups(request.recipe, request.training_files)
    rows = training_rows(setup, groups)
    kwargs, uri, imports = dict(request.fit.kwargs), request.previous, request.recipe.preparation.imports
    with packages.running_user_code():
        building.import_all(imports)
        fit = building.resolve(request.fit.reference, "fit")
        ready = {}
        if request.extends:
            ready["previous"] = states.decode_state(workers.store.storage.read(uri), uri) if uri else None
        origin = "fit_kwargs and extend_from" if request.extends else "fit_kwargs"
        state = fit(rows, **building.keywords_for(fit, kwargs, origin, 1, ready=ready))
    state_uri = workers.store.put_bytes("states", states.encode_state(state), states.SUFFIX)
    cache.add_state(request, state_uri, setup.raw, packages.PackageUse(request.fit, imports, "pandas").so_far())
    return request.fitted(state_uri)


def read_training_rows(setup: Setup, files: list[SourceFile]) -> Iterator[pa.Table]:
    for _, pieces, _ in setup.read(files):
        yield from (rows for split, rows in pieces if split in ("train", WHOLE))


def training_rows(setup: Setup, groups: list[list[SourceFile]]) -> Any:
    """The raw training rows as a Ray Dataset."""
    references = [ray.put(files) for files in groups]

    def read(batch: dict[str, Any]) -> Iterator[pa.Table]:
        for index in batch["id"]:
            yield from read_training_rows(setup, ray.get(references[index]))

    rows = tasks.numbered(len(groups)).map_batches(read, batch_size=None)
    # The rows come in the files' order, so that a state which depends on the order of the rows is the same each time.
    rows.context.execution_options.preserve_order = True
    exact_numbers.keep_exact(rows, setup.raw)
    return rows
