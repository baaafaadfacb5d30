"""The driver's side of joins: reading their tables once, for all tasks."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from airflow_provider_rayxla.cluster.preprocess.setup import Setup, task_reader
from airflow_provider_rayxla.cluster.preprocess.workers import Workers
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.data.sources.joined_tables import JoinedTable, read_table, text_columns
from airflow_provider_rayxla.protocol.codec import digest, to_json
from airflow_provider_rayxla.protocol.dataset import Request
from airflow_provider_rayxla.protocol.joins import JoinFacts, Matches
from airflow_provider_rayxla.store.datasets.holdings import Planned, parts_of


def _read(root: str, archived: bool, request: Request) -> list[JoinedTable]:
    """The store keeps a copy of a table of several files, so that a day's new file is the only one to read."""
    store, recipe, tables = tasks.worker_store(root), request.recipe, []
    with typed(" while reading a joined table"):
        task_reader(root, recipe, archived=archived)
        for position, (join, listing) in enumerate(zip(recipe.preparation.joins, request.joined, strict=True)):
            text = text_columns(join, position, recipe.contract.raw if recipe.contract else [])
            key = digest([store.relative(join.source), to_json(replace(listing.reading, tables=[])), text])
            uri, earlier = store.uri("index", "joined", f"{key}.arrow"), None
            with suppress(FileNotFoundError):
                earlier = None if request.refresh else JoinedTable.decode(store.storage.read(uri))
            tables.append(table := read_table(store.storage, join, listing, text, earlier))
            is_new = earlier is None or earlier.contents != table.contents
            if is_new and (earlier or request.refresh or len(listing.files) > 1):
                store.storage.write(uri, table.encode())
    return tables


def read_tables(workers: Workers, request: Request) -> list[JoinedTable]:
    if not request.joined:
        return []
    workers.driver.update(phase="reading joined tables", done=None, total=None)
    read = partial(_read, workers.store.root, workers.archived)
    ((_, tables),) = workers.each(read, [replace(request, sources={}, history=[])])
    return tables


def _pace(setup: Setup) -> list[tuple[float, float]]:
    with typed(" while reading a joined table"):
        return [lookup.pace() for lookup in setup.joins.lookups if lookup]


def check_tables(workers: Workers, setup: Setup) -> list[tuple[float, float]]:
    """Index the tables, which refuses keys that repeat or cannot match. Returns the pace of each."""
    return next(iter(workers.each(_pace, [setup])))[1] if setup.recipe.preparation.joins else []


def facts_of(request: Request, planned: Planned, paces: list[tuple[float, float]]) -> list[JoinFacts]:
    def matches(position: int, split: str) -> Matches:
        files = (file for part in parts_of({split: planned[split]}) for file in part.files)
        return sum((file.matches[position] for file in files if file.matches), Matches())

    return [
        JoinFacts(listing.version, {split: matches(position, split) for split in planned}, *paces[position])
        for position, listing in enumerate(request.joined)
    ]
