"""The preprocessing job: survey the sources, fit if needed, build the missing parts, and publish the dataset."""

from functools import partial

from airflow_provider_rayxla.cluster.preprocess import fitting, joining, outlining, survey
from airflow_provider_rayxla.cluster.preprocess.builder import common_packages
from airflow_provider_rayxla.cluster.preprocess.parts import (
    add_missing_profiles,
    build_missing,
    in_one_schema,
    installed_for_transform,
)
from airflow_provider_rayxla.cluster.preprocess.setup import Setup
from airflow_provider_rayxla.cluster.preprocess.workers import Workers
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.driver import Driver, say
from airflow_provider_rayxla.data.prepare import feature_columns
from airflow_provider_rayxla.devices.versions import imported, installed
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.dataset import Packages, Request
from airflow_provider_rayxla.protocol.errors import StoreError, name_some
from airflow_provider_rayxla.protocol.preprocess import PreprocessResult, PreprocessSpec
from airflow_provider_rayxla.store.datasets.cache import Cache, RecipeCache, Vanished, describe_result, withheld_in
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.datasets.holdings import Holdings, parts_of
from airflow_provider_rayxla.store.datasets.outlines import contexts
from airflow_provider_rayxla.store.datasets.parts import upgrades
from airflow_provider_rayxla.usercode import packages


def run(driver: Driver) -> PreprocessResult:
    spec = from_json(PreprocessSpec, driver.spec.params)
    request = spec.request
    driver.update(cache_reason=spec.reason, versions=imported() | installed(["pandas"]))
    dataset, processed = Preprocessing(driver).dataset(request, spec.earlier_state)
    Cache(driver.store).remember(driver.spec.task, request, dataset)
    return describe_result(dataset, processed)


class Preprocessing:
    """Makes a dataset. Evaluation and prediction pass `archived`, to run a model's own transform."""

    def __init__(self, driver: Driver, *, archived: bool = False) -> None:
        self.driver, self.store, self.cache = driver, driver.store, Cache(driver.store)
        self.workers = Workers(driver, archived=archived)

    def dataset(self, request: Request, earlier_state: str | None = None) -> tuple[Dataset, int]:
        """The dataset, and how many files had to be processed for it."""
        self.workers.await_cpu()
        for _ in range(2):
            try:
                return self._dataset(request, earlier_state)
            except Vanished:
                say("A pruning has removed some of the cached data meanwhile.")
        raise StoreError("The dataset's state, code or shards were pruned while it was made. Run the task again.")

    def _dataset(self, request: Request, earlier_state: str | None) -> tuple[Dataset, int]:
        self.driver.update(phase="planning")
        asked = survey.with_times(self.workers, request) if request.lacks_times else request
        request = self.cache.with_known_state(asked)
        held, contract = self.cache.holdings(request), request.recipe.contract
        by_file = {} if contract else survey.file_columns(self.workers, request, held)
        tables = joining.read_tables(self.workers, request)
        raw = contract.raw if contract else survey.common_columns(request, by_file, tables)
        if not contract:
            feature_columns.check_names(request.recipe.feature_columns, [column.name for column in raw])
        shared = tasks.share([table.rows for table in tables]) if tables else list
        setup_for = partial(
            Setup,
            self.store.root,
            raw=raw,
            trained_on=request.trained_on,
            archived=self.workers.archived,
            tables=shared,
        )
        setup = setup_for(request.recipe)
        paces = joining.check_tables(self.workers, setup)
        if asked.fit and (request.fit or not fitting.state_is_current(self.cache, asked, raw)):
            request = fitting.fit_state(self.workers, self.cache, asked, setup)
            held, setup = self.cache.holdings(request), setup_for(request.recipe)
            if earlier_state not in (None, request.recipe.preparation.state_uri):
                say("The refit changed the state, so every file is processed again. state_from=... would avoid that.")
        cache = RecipeCache(self.store, request.recipe)
        # Pruning does not remove what a running job lists in its progress under `uses`.
        self.driver.update(uses=[cache.folder, request.recipe.preparation.state_uri])
        on_cluster = self._installed_versions(cache, held, setup)
        outlines = outlining.outlines_of(self.workers, request, setup)
        has_context = request.joined or request.recipe.preparation.grouping
        planned = held.plan(raw, on_cluster, contexts(request, outlines, raw) if has_context else None)
        processed = build_missing(self.workers, request, setup, planned, by_file, outlines)
        add_missing_profiles(self.workers, request, setup, planned)
        parts = parts_of(planned)
        cache.note_packages(on_cluster | common_packages(part.packages for part in parts))
        if withheld := withheld_in(parts):
            say(f"Taken for labels, which a prediction does without: {name_some(map(repr, withheld))}.")
        shards, joins = in_one_schema(self.store, request, planned), joining.facts_of(request, planned, paces)
        return self.cache.publish(request, shards, raw, parts, joins), processed

    def _installed_versions(self, cache: RecipeCache, held: Holdings, setup: Setup) -> Packages:
        """The versions that a worker has installed of the packages that made the cached rows."""
        noted = cache.packages() or {}
        names = sorted({*noted, *held.package_names})
        if not names:
            return {}
        ((_, found),) = self.workers.each(packages.installed, [names])
        if unseen := [name for name in names if name not in found]:
            found |= installed_for_transform(self.workers, setup, unseen)
        if changed := upgrades(noted, found):
            say(f"Cached rows were made with other versions of {name_some(changed)}, and are made again.")
        return noted | found
