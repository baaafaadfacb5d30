"""Running a function over units of work: as Ray tasks, or with Ray Data for a shuffle or a pool of actors.

Ray Data takes seconds to import, in the driver and in each worker, so it is used only where it adds something.
"""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import ray

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store

T = TypeVar("T")
R = TypeVar("R")

# A value that is sent on to the next stage of a shuffle, with the key that decides which call gets it.
Message = tuple[int, Any]
Stage = Callable[[int, list[Any]], Iterable[Message]]

# How many tasks Ray knows of at a time. An autoscaler sizes the cluster by those that wait.
_MOST_SUBMITTED = 512
# A task is run again if its node is lost, which can happen many times on spot instances.
_RETRIES = 10


@cache
def worker_store(root: str) -> Store:
    return Store(Storage(), root)


def numbered(count: int, *, ready: bool = False) -> Any:
    """A Ray Dataset of the ids 0 to count - 1, each in a block, and so a task, of its own.

    With `ready`, the driver makes the blocks. A task that made them could not start once actors hold all the CPUs.
    """
    import ray.data

    context = ray.data.DataContext.get_current()
    # Our tasks report their errors themselves, once. Ray Data would log each again, with its plans and statistics.
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context.enable_progress_bars = False
    # Otherwise only the text of a task's error reaches the driver, inside one of Ray's.
    context.raise_original_map_exception = True
    if ready:
        return ray.data.from_items([{"id": index} for index in range(count)], override_num_blocks=count)
    return ray.data.range(count, override_num_blocks=count)


def await_cpu(driver: Driver, **options: Any) -> None:
    """Wait under `startup_timeout` for a first CPU. The worker that this starts is then reused."""
    driver.wait_for({"CPU": 1})
    ray.get(ray.remote(lambda: None).options(**options).remote())


def _call(function: Callable[[T], R], item: T) -> R:
    return function(item)


def each(function: Callable[[T], R], items: Sequence[T], **options: Any) -> Iterator[tuple[int, R]]:
    """`function` of every item, with the item's index, in the order in which they finish."""
    task: Any = ray.remote(_call).options(max_retries=_RETRIES, scheduling_strategy="SPREAD", **options)
    shared, waiting = ray.put(function), enumerate(items)
    submitted: dict[Any, int] = {}
    while True:
        for index, item in islice(waiting, _MOST_SUBMITTED - len(submitted)):
            submitted[task.remote(shared, item)] = index
        if not submitted:
            return
        (finished,), _ = ray.wait(list(submitted))
        yield submitted.pop(finished), ray.get(finished)


def share(value: T) -> Callable[[], T]:
    """Put a value into the object store, and return a function that fetches it in any task."""
    reference = ray.put(value)
    return lambda: ray.get(reference)


def in_one_process(items: Sequence[T], first: Callable[[T], Iterable[Message]], *later: Stage) -> list[Message]:
    """What `shuffled` gives, computed here."""
    messages = [message for item in items for message in first(item)]
    for stage in later:
        by_key: dict[int, list[Any]] = {}
        for key, value in messages:
            by_key.setdefault(key, []).append(value)
        messages = [message for key in sorted(by_key) for message in stage(key, by_key.pop(key))]
    return messages


def _blocks(messages: Iterable[Message]) -> Iterator[Any]:
    import pyarrow as pa

    for key, value in messages:
        yield pa.table({"key": [key], "value": pa.array([pickle.dumps(value)], pa.large_binary())})


def _for_groups(stage: Stage) -> Callable[[Any], Iterator[Any]]:
    def run(group: Any) -> Iterator[Any]:
        values = [pickle.loads(value.as_buffer()) for value in group["value"]]
        yield from _blocks(stage(group["key"][0].as_py(), values))

    return run


def shuffled(
    items: Sequence[T], first: Callable[[T], Iterable[Message]], *later: Stage, **options: Any
) -> Iterator[Message]:
    """Run `first` on each item. Each later stage is called once for each key, with all values that were sent under it.

    Values travel pickled, so Ray Data neither sees nor changes their types. It spills to disk what memory cannot hold.
    """
    if len(items) < 2:
        for _, messages in each(lambda item: in_one_process([item], first, *later), items, **options):
            yield from messages
        return
    from ray.data.context import ShuffleStrategy

    references = [ray.put(item) for item in items]

    def start(batch: dict[str, Any]) -> Iterator[Any]:
        for index in batch["id"]:
            yield from _blocks(first(ray.get(references[index])))

    rows = numbered(len(items))
    # The default shuffle keeps its data in actors, which reserve CPUs and do not survive the loss of a node.
    rows.context.shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
    rows = rows.map_batches(start, batch_size=None, **options)
    for stage in later:
        rows = rows.groupby("key").map_groups(_for_groups(stage), batch_format="pyarrow", **options)
    for row in rows.iter_rows():
        yield int(row["key"]), pickle.loads(row["value"])


def on_actors(actor: type, arguments: tuple[Any, ...], count: int, actors: int, **options: Any) -> Iterator[Any]:
    """The rows that a pool of `actor(*arguments)` returns for the ids 0 to count - 1."""
    if min(actors, count) == 1:
        only: Any = ray.remote(actor).options(max_restarts=_RETRIES, max_task_retries=_RETRIES, **options)
        # A restart needs the arguments again, and Ray keeps them only while someone refers to them.
        kept = [ray.put(argument) for argument in arguments]
        only = only.remote(*kept)
        for index in range(count):
            yield from ray.get(only.__call__.remote({"id": [index]})).to_pylist()
        return
    ids = numbered(count, ready=True)
    pool = ray.data.ActorPoolStrategy(size=min(actors, count), max_tasks_in_flight_per_actor=1)
    # `startup_timeout` limits the wait for the actors.
    ids.context.wait_for_min_actors_s = -1
    yield from ids.map_batches(
        actor, fn_constructor_args=arguments, compute=pool, batch_size=None, **options
    ).iter_rows()
