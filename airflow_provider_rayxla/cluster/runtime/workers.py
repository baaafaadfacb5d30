"""Running a function on a group of workers, and relaying what they report. Imports no torch."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray

from airflow_provider_rayxla.cluster.runtime import lone_worker
from airflow_provider_rayxla.cluster.runtime.driver import Driver, say
from airflow_provider_rayxla.cluster.runtime.mailbox import Mailbox, Message
from airflow_provider_rayxla.cluster.runtime.worker_main import Work as Work
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import JobFailedError, RayXLAError, name_some
from airflow_provider_rayxla.protocol.progress import WAITING, Restart
from airflow_provider_rayxla.protocol.secrets import hide_in_text
from airflow_provider_rayxla.protocol.shape import Shape

_COLLECT_SECONDS = 0.5
_WIND_UP_SECONDS = 60
_SILENT_SECONDS = 15
_SHOWN_RESTARTS = 20


def describe_stall(positions: dict[int, Json]) -> str:
    """Name the rank that is furthest behind, since the others are waiting for it in a collective."""
    if not positions:
        return ""
    reached = {rank: (at["ticks"], at["exchanges"]) for rank, at in positions.items()}
    behind = sorted(rank for rank in reached if reached[rank] == min(reached.values()))
    at = positions[behind[0]]
    if len(behind) == len(positions) > 1:
        places = name_some(f"rank {rank} in {positions[rank]['where']}" for rank in behind)
        return f"All ranks are at step {at['step']}: {places}."
    return f"Rank {name_some(behind)} fell behind, at step {at['step']} in {at['where']}."


class Workers:
    """With `may_be_alone`, a single worker on the CPU starts sooner, but gets no notice of a preemption."""

    def __init__(self, driver: Driver, shape: Shape, max_failures: int = 3, *, may_be_alone: bool = False) -> None:
        self.driver, self.shape, self.max_failures = driver, shape, max_failures
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self.mailbox: Any = (
            ray.remote(Mailbox).options(num_cpus=0, label_selector=here, max_restarts=-1, max_task_retries=-1).remote()
        )
        device = get_device(shape.device)
        self._resources: Mapping[str, float]
        if may_be_alone and shape.num_workers == 1 and not shape.scaling_kwargs and not device.resource:
            self._start, self._resources = lone_worker.run, device.scaling(shape)["resources_per_worker"]
        else:
            from airflow_provider_rayxla.cluster.runtime import ray_train  # takes seconds, while the mailbox starts

            self._start, self._resources = ray_train.run, ray_train.scaling_config(shape).total_resources
        self._positions: dict[int, Json] = {}
        self._results: list[Any] = []
        self._payload: list[Any] = []
        self._restarts: list[Restart] = []
        self._losses, self._started, self._preempted, self._heard_at = 0, False, False, 0.0
        self._collecting = threading.Lock()
        driver.describe_stall = lambda: describe_stall(self._positions)
        driver.wind_up = self._wind_up
        driver.update(device=shape.device, num_workers=shape.num_workers, devices_per_worker=shape.devices_per_worker)

    def expect(self) -> None:
        """Wait for workers under `startup_timeout`, and from then on relay what they post to the mailbox."""
        self.driver.wait_for(self._resources)
        threading.Thread(target=self._relay, daemon=True).start()

    def run(self, import_work: Callable[[], Work], make_payload: Callable[[], Any]) -> Any:
        """Call the function that `import_work` returns on every worker, and return what rank 0 returned.

        A worker calls `import_work` only once its device is set up, because torch-xla reads its settings on import.
        The payload is made while the workers start, since it may have large arguments to download.
        """
        config = {
            "mailbox": self.mailbox,
            "import_work": import_work,
            "imports": self.driver.spec.imports,
        }
        self.expect()
        threading.Thread(target=self._provide, args=(make_payload,), daemon=True).start()
        self._start(self.driver, self.shape, config, self.max_failures)
        self._collect()
        if not self._results:
            raise JobFailedError("The workers ended without a result.")
        return self._results[-1]

    def _provide(self, make_payload: Callable[[], Any]) -> None:
        try:
            payload = ray.put(make_payload())
            with self._collecting:
                self._payload = [payload]
                # Making the payload may have entered a loading phase, under stall_timeout. That phase ends here.
                if self._started:
                    self.driver.update(phase="starting workers")
                elif self.driver.phase != WAITING:
                    self.driver.wait_for(self._resources, held=True)
            self._collect()
        except Exception as error:
            self.driver.fail(error)

    def _wind_up(self) -> None:
        deadline = time.monotonic() + _WIND_UP_SECONDS
        while not ray.get(self.mailbox.wind_up.remote(), timeout=10) and time.monotonic() < deadline:
            time.sleep(0.1)
        # Collect the last updates here, because the relay thread may be the one that is failing the job.
        for rank, kind, content in ray.get(self.mailbox.collect.remote(self._payload), timeout=10):
            if kind == "update":
                self._on_update(rank, content)

    def _relay(self) -> None:
        try:
            while True:
                self._collect()
                time.sleep(_COLLECT_SECONDS)
        except Exception as error:
            self.driver.fail(error)

    def _collect(self) -> None:
        with self._collecting:
            messages: list[Message] = ray.get(self.mailbox.collect.remote(self._payload))
            # An error ends the job, so it comes last.
            for rank, kind, content in sorted(messages, key=lambda message: message[1] == "error"):
                getattr(self, f"_on_{kind}")(rank, content)
            # Ray ends the workers at the notice's deadline, and reports no error for that.
            if self._preempted and time.monotonic() - self._heard_at > _SILENT_SECONDS:
                self._await_replacement()

    def _await_replacement(self) -> None:
        say("The workers were preempted, and restart when there are nodes for them.")
        self._started = self._preempted = False
        self._restart("The workers were preempted", held=False)

    def _restart(self, cause: str, *, held: bool) -> None:
        step = max((position["step"] for position in self._positions.values()), default=0)
        self._positions.clear()
        self._restarts.append(Restart(time.time(), step or None, hide_in_text(cause)[:300]))
        self.driver.update(restarts=self._restarts[-_SHOWN_RESTARTS:])
        self.driver.wait_for(self._resources, "restarting", held=held)

    def _on_preempted(self, rank: int, ranks: list[int]) -> None:
        self._preempted = True
        say(f"The node of rank {name_some(ranks)} is about to be preempted, so a checkpoint is saved now.")

    def _on_started(self, rank: int, content: None) -> None:
        if self._preempted:
            self._await_replacement()
        self._started = True
        if self.driver.phase == WAITING:
            self.driver.update(phase="starting workers")

    def _on_position(self, rank: int, position: Json) -> None:
        if position["ticks"] != self._positions.get(rank, {}).get("ticks"):
            self.driver.advanced()
        self._positions[rank], self._heard_at = position, time.monotonic()

    def _on_say(self, rank: int, text: str) -> None:
        say(text)

    def _on_update(self, rank: int, fields: Json) -> None:
        self.driver.update(**fields)

    def _on_result(self, rank: int, result: Any) -> None:
        self._results.append(result)

    def _on_error(self, rank: int, error: Json) -> None:
        self.driver.fail(RayXLAError.from_json(error))

    def _on_lost(self, rank: int, error: Json) -> None:
        if self._preempted:
            # Ray does not count these against max_failures.
            self._await_replacement()
            return
        cause = RayXLAError.from_json(error)
        self._losses += 1
        self._started = False
        if self._losses <= self.max_failures:
            where = "" if cause.rank is None else f" (rank {cause.rank})"
            text = f"{cause.message.partition('. ')[0]}{where}"
            say(f"{text}. Restart {self._losses} of {self.max_failures}.")
            self._restart(text, held=True)
