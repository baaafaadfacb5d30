"""Run one command, and end all its descendants when it exits or its owner goes away.

Run as a script by `Process`. The owner holds the other end of standard input, so even its SIGKILL is noticed.
Process groups would not do: Ray's job drivers and Airflow's tasks leave theirs, and may outlive their parents.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.2


class _Family:
    """The descendants of this process."""

    def __init__(self) -> None:
        # On Linux, a subreaper inherits its orphaned descendants. On other systems, they must be recorded before their
        # parent exits.
        self._adopts_orphans = sys.platform == "linux" and not ctypes.CDLL(None).prctl(
            _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0
        )
        self._members: set[psutil.Process] = set()

    def track(self) -> None:
        if not self._adopts_orphans:
            self._refresh()

    def kill(self) -> None:
        # Repeated, because a process may fork between being listed and being killed.
        while self._refresh():
            for process in self._members:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.02)
            _reap()

    def _refresh(self) -> bool:
        # psutil compares start times as well as ids, so a reused id is never taken for a member.
        members = {process for process in self._members if process.is_running()}
        for root in [psutil.Process(), *members]:
            with suppress(psutil.NoSuchProcess):
                if root not in members or root.ppid() == 1:
                    members.update(root.children(recursive=True))
        self._members = members
        return bool(members)


def _reap() -> dict[int, int]:
    """Collect the children that have ended, and return their exit statuses by id."""
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            statuses[ended[0]] = code if code >= 0 else 128 - code
    return statuses


def main(command: list[str]) -> int:
    """Return the command's exit status, as a shell would report it."""
    wakeup, notify = os.pipe()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: os.write(notify, b"."))
    family = _Family()
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while not select.select([sys.stdin, wakeup], [], [], _POLL_SECONDS)[0]:
            family.track()
            if (status := _reap().get(child.pid)) is not None:
                return status
        return 128 + signal.SIGKILL
    finally:
        family.kill()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
