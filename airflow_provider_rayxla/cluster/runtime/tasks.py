"""Running a function over units of work with Ray Data."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import ray

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store

T = TypeVar("T")
R = TypeVar("R")


@cache
def worker_store(root: str) -> Store:
    return Store(Storage(), root)


def numbered(count: int, *, ready: bool = False) -> Any:
    """A Ray Dataset of the ids 0 to count - 1, each in a block, and so a task, of its own.

    With `ready`, the driver makes the blocks. A task that made them could not start once actors hold all the CPUs.
    """
    import ray.data  # takes seconds, which a job with one unit of work saves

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


def each(function: Callable[[T], R], items: Sequence[T], **options: Any) -> Iterator[tuple[int, R]]:
    """`function` of every item, with the item's index, in the order in which they finish."""
    if len(items) < 2:
        task: Any = ray.remote(lambda item: function(item)).options(**options)
        yield from enumerate(ray.get([task.remote(item) for item in items]))
        return
    references = [ray.put(item) for item in items]

    def run(batch: dict[str, Any]) -> dict[str, Any]:
        ids = batch["id"].tolist()
        return {"id": ids, "result": [ray.cloudpickle.dumps(function(ray.get(references[index]))) for index in ids]}

    for row in numbered(len(items)).map_batches(run, batch_size=None, **options).iter_rows():
        yield int(row["id"]), ray.cloudpickle.loads(row["result"])


def on_actors(actor: type, arguments: tuple[Any, ...], count: int, actors: int, **options: Any) -> Iterator[Any]:
    """The rows that a pool of `actor(*arguments)` returns for the ids 0 to count - 1."""
    pool = ray.data.ActorPoolStrategy(size=min(actors, count), max_tasks_in_flight_per_actor=1)
    ids = numbered(count, ready=True)
    # `startup_timeout` limits the wait for the actors.
    ids.context.wait_for_min_actors_s = -1
    yield from ids.map_batches(
        actor, fn_constructor_args=arguments, compute=pool, batch_size=None, **options
    ).iter_rows()
