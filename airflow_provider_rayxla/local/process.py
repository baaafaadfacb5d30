"""Supervised processes, and the life cycle that the local services share."""

import shutil
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_TAIL_LINES = 20
_TAIL_WIDTH = 300


class ServiceError(RuntimeError):
    """A local service died, refused a request or did not become ready."""


class Process:
    """A running command whose descendants all end with it, and with the Python process that started it."""

    def __init__(self, name: str, command: Sequence[str | Path], *, env: Mapping[str, str], folder: Path) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        with self.log.open("ab") as log:
            # -P keeps ray.py and airflow.py, beside the supervisor, off its import path.
            # A session of its own keeps Ctrl-C from reaching the command before its owner has decided what to do.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", _SUPERVISOR, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=env,
                start_new_session=True,
            )

    @property
    def status(self) -> int | None:
        """The exit status, or None while the command runs."""
        return self._supervisor.poll()

    def wait(self) -> int:
        """Return the exit status, once the command has ended by itself."""
        return self._supervisor.wait()

    def kill(self) -> None:
        """Send SIGKILL to the command and all its descendants, and return once they are gone."""
        # Closing the pipe is not enough, because a fork of this process may hold it open too.
        self._supervisor.terminate()
        self._supervisor.wait()
        if self._supervisor.stdin:
            self._supervisor.stdin.close()

    def log_tail(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
        return "\n".join([f"The end of {self.log}:", *(line[:_TAIL_WIDTH] for line in lines)])

    def exit_error(self) -> ServiceError:
        return ServiceError(f"{self.name} exited with status {self.status}. {self.log_tail()}")


class Service(ABC):
    """A server made of supervised processes, with its state and logs in one folder.

    Starting has two halves, so that several services can come up at once without threads.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._processes: dict[str, Process] = {}
        self._shortcut: Path | None = None

    @abstractmethod
    def launch(self) -> None:
        """Start the first processes and return at once."""

    @abstractmethod
    def wait_until_ready(self) -> None:
        """Finish what `launch` began."""

    def start(self) -> Self:
        """Return once the service answers. If that fails, nothing is left running."""
        if self._processes:
            raise ServiceError(f"The {type(self).__name__} in {self.folder} is already started; stop it first.")
        try:
            self.launch()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        """End every process. There is no grace period: these services hold nothing that needs one."""
        for name in reversed(list(self._processes)):
            self._kill(name)
        if self._shortcut:
            shutil.rmtree(self._shortcut.parent, ignore_errors=True)
            self._shortcut = None

    def check(self) -> None:
        """Raise `ServiceError`, with the end of its log, if a process has died."""
        for process in list(self._processes.values()):
            if process.status is not None:
                raise process.exit_error()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _spawn(self, name: str, command: Sequence[str | Path], env: Mapping[str, str]) -> None:
        if name in self._processes:
            raise ServiceError(f"{name} is already started; kill it first.")
        # A killed process leaves its temporary files behind, so they belong in the folder.
        temporary = self._short_folder() / "tmp"
        temporary.mkdir(exist_ok=True)
        self._processes[name] = Process(name, command, env={**env, "TMPDIR": str(temporary)}, folder=self.folder)

    def _kill(self, name: str) -> None:
        if name in self._processes:
            self._processes[name].kill()
            del self._processes[name]

    def _wait(self, condition: Callable[[], T | None], what: str, timeout: float = 300) -> T:
        """Return the first true value of `condition`, giving up as soon as a process dies."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            self.check()
            if time.monotonic() > deadline:
                tails = "\n".join(process.log_tail() for process in self._processes.values())
                raise ServiceError(f"Waited {timeout:g} s for {what}.\n{tails}")
            time.sleep(0.25)
        return value

    def _short_folder(self) -> Path:
        """A short path to the folder, for Unix sockets, whose paths are limited to about 100 bytes."""
        if self._shortcut is None:
            self._shortcut = Path(tempfile.mkdtemp(prefix="rx", dir="/tmp")) / "d"
            self._shortcut.symlink_to(self.folder)
        return self._shortcut
