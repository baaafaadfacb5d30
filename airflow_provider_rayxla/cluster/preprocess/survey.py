"""What a job must learn from the source files before it transforms any: their times, and their columns' types."""

from functools import partial

from airflow_provider_rayxla.cluster.preprocess.setup import task_reader
from airflow_provider_rayxla.cluster.preprocess.workers import Workers
from airflow_provider_rayxla.cluster.runtime.driver import say
from airflow_provider_rayxla.cluster.runtime.failures import typed
from airflow_provider_rayxla.data.prepare import groups, joins
from airflow_provider_rayxla.data.schema import raw_types
from airflow_provider_rayxla.data.schema.column_order import ColumnOrder
from airflow_provider_rayxla.data.sources.joined_tables import JoinedTable, added_columns
from airflow_provider_rayxla.data.sources.raw import RawReader
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Recipe, Request, SourceFile
from airflow_provider_rayxla.protocol.periods import Times
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets import raw_columns
from airflow_provider_rayxla.store.datasets.file_times import FileTimes
from airflow_provider_rayxla.store.datasets.holdings import Holdings

# Each file's columns with the types that they would have if it were the only file, by the file's id.
FileColumns = dict[str, list[RawColumn]]


def _read_times(root: str, recipe: Recipe, archived: bool, column: str, files: list[SourceFile]) -> dict[str, Times]:
    with typed(" while reading the sources"):
        return task_reader(root, recipe, archived=archived).times(files, column)


def _read_columns(root: str, recipe: Recipe, archived: bool, files: list[SourceFile]) -> FileColumns:
    with typed(" while reading the sources"):
        return task_reader(root, recipe, archived=archived).survey(files)


def with_times(workers: Workers, request: Request) -> Request:
    """The request with its split by time applied. Only files whose times the store does not know are read."""
    driver, known, found = workers.driver, FileTimes(workers.store, request), dict[str, Times]()
    driver.update(phase="reading times", done=0, total=len(known.unknown), unit="files")
    read = partial(_read_times, workers.store.root, request.recipe, workers.archived, known.rule.column)
    for _, of_task in workers.each(read, workers.groups(request.recipe, known.unknown)):
        found |= {file_id: found.get(file_id, Times()) + times for file_id, times in of_task.items()}
        driver.update(done=len(found))
        driver.advanced()
    known.add(found)
    return known.applied()


def file_columns(workers: Workers, request: Request, held: Holdings) -> FileColumns:
    """Every file's columns. They are needed first, so that the transform gets a column in one type from all files."""
    driver, store, recipe = workers.driver, workers.store, request.recipe
    unknown = [file for file in request.files if file.id not in held.own]
    driver.update(phase="reading types", done=0, total=len(unknown), unit="files")
    known = in_parallel(RawReader(store.storage, recipe).known_columns, unknown)
    found = {file.id: columns for file, columns in zip(unknown, known, strict=True) if columns is not None}
    work = workers.groups(recipe, [file for file in unknown if file.id not in found])
    surveyed: list[FileColumns] = [{}] * len(work)
    done = set(found)
    for index, of_task in workers.each(partial(_read_columns, store.root, recipe, workers.archived), work):
        surveyed[index] = of_task
        done.update(of_task)
        driver.update(done=len(done))
        driver.advanced()
    # Several tasks may have read one file. Their results are combined in the file's order, not in the order in which
    # they finished, because that decides the order of a column's categories.
    for of_task in surveyed:
        for file_id, columns in of_task.items():
            found[file_id] = raw_columns.combine([found.get(file_id, []), columns], raw_types.widen)
    order = ColumnOrder(store, recipe)
    return {file.id: order.sorted(found[file.id]) if file.id in found else held.own[file.id] for file in request.files}


def common_columns(request: Request, by_file: FileColumns, tables: list[JoinedTable]) -> list[RawColumn]:
    """The columns in types that fit every file. The log names each column that becomes text for the sake of some."""
    preparation, own = request.recipe.preparation, list(by_file.values())
    names = dict.fromkeys(column.name for columns in own for column in columns)
    added = [added_columns(join, at, tables[at]) for at, join in enumerate(preparation.joins)]
    if names:
        joins.check_names(preparation.joins, list(names), added)
    if preparation.grouping and names:
        groups.check_names(preparation.grouping, [*names, *(column.name for new in added for column in new)])
        # Rows of several files meet in one batch, where a column that one of them lacks is null.
        gaps = {
            name
            for columns in own
            if 0 < len(columns) < len(names)
            for name in names.keys() - {c.name for c in columns}
        }
        own.append([RawColumn(name, "null", nulls=True) for name in gaps])
    raw = raw_columns.merge([*own, *added], request.fitted_on, raw_types.widen)
    text = {column.name for column in raw if column.is_text}
    others = {
        column.name: f"{column.type} in {file.name}"
        for file in request.files
        for column in by_file[file.id]
        if column.name in text and not column.is_text and column.type != "null"
    }
    for name, where in others.items():
        say(f"The column {name!r} is text in every file, as some need that. On its own it would be {where}.")
    return raw
