"""Copying the files that loggers and the user's code write to the store: during a run, at its end and on failure."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.errors import RayXLAError, StoreError
from airflow_provider_rayxla.store.models.artifacts import Mirror

_SYNC_SECONDS = 15.0
_LAST_PAUSES = (1, 2, 5, 10, 20, 40, 60, 60)
_BESIDE_ROOT = "working_dir"


class Artifacts:
    """Every rank has one, but only a node's first worker copies. Each node other than rank 0's gets a subfolder."""

    def __init__(self, run: Run, attempt: int, workspace: Path) -> None:
        place = process.current()
        own, nodes = place.group.workers[place.rank], {worker.node_rank for worker in place.group.workers}
        first = place.group.workers[0].node_rank
        self.run, self.attempt, self.workspace = run, attempt, workspace.resolve()
        self.uri = f"{run.artifacts_uri}/" + ("" if own.node_rank == first else f"node-{own.node_rank}/")
        self._foreign: set[Path | str] = {Path(run.store.root), *(f"node-{node}" for node in nodes - {first})}
        self.copies = own.local_rank == 0
        self._mirrors = [Mirror(run.store.storage, self.workspace, self.uri, self._foreign)] if self.copies else []
        self._others: list[Mirror] = []
        self._lock = threading.RLock()
        self._restored = False
        self._closed = threading.Event()
        self.flush_loggers: Callable[[], None] = lambda: None

    def use_root(self, root: str) -> bool:
        """Make the Trainer's root folder the top of `artifacts_uri`. False for a folder that cannot be copied."""
        folder = Path(root.removeprefix("file://")).resolve()
        # A parent of the workspace, such as /tmp, or a home folder holds far more than this run's files.
        if "://" in root.removeprefix("file://") or folder in (*self.workspace.parents, Path.home()):
            return False
        if folder != self.workspace and len(self._mirrors) == 1:
            rest = self._mirrors[0]
            top = Mirror(rest.storage, folder, self.uri, {*self._foreign, _BESIDE_ROOT})
            top.take_over(rest)
            rest.uri, rest.skip = f"{self.uri}{_BESIDE_ROOT}/", {*self._foreign, folder}
            self._mirrors.append(top)
        return True

    def copy_too(self, folder: Path, uri: str) -> None:
        """Keep one more folder in the store. Later attempts do not get its files back."""
        self._others.append(Mirror(self.run.store.storage, folder, uri))

    def begin(self) -> None:
        """Fetch the files of earlier attempts, and keep the store up to date from now on."""
        self._restore()
        if self._mirrors:
            threading.Thread(target=self._sync_periodically, daemon=True, name="rayxla-artifacts").start()

    def _restore(self) -> None:
        with self._lock:
            if self.attempt > 1 and not self._restored:
                for mirror in self._mirrors:
                    mirror.restore(f".attempt-{self.attempt - 1}")
            self._restored = True

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Files that are written within this block stay on the node."""
        with self._lock:
            before = [mirror.scan() for mirror in self._mirrors]
            try:
                yield
            finally:
                for mirror, files in zip(self._mirrors, before, strict=True):
                    mirror.ignore_since(files)

    def sync(self) -> None:
        with self._lock:
            self._restore()
            if news := [mirror for mirror in (*self._mirrors, *self._others) if mirror.has_news()]:
                self.run.check_current(self.attempt)
                for mirror in news:
                    mirror.sync()

    def _sync_periodically(self) -> None:
        took = 0.0
        # Large files that keep changing must not take all of the node's network.
        while not self._closed.wait(max(_SYNC_SECONDS, 5 * took)):
            began = time.monotonic()
            with suppress(RayXLAError, OSError):
                self.sync()
            took = time.monotonic() - began

    def rescue(self) -> None:
        """Copy what can be copied after a failure. Errors here are ignored, so that they do not hide the first one."""
        self._closed.set()
        for step in (self.flush_loggers, self.sync):
            with suppress(Exception):
                step()

    def close(self) -> None:
        self._closed.set()
        for pause in (*_LAST_PAUSES, None):
            try:
                self.sync()
                return
            except StoreError as error:
                if pause is None or not error.retryable:
                    raise
                time.sleep(pause)
