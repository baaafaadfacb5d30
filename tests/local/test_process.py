import os
import subprocess
import sys

import psutil
import pytest

from airflow_provider_rayxla.local.process import Process, Service, ServiceError
from tests.support.processes import alive, working_in
from tests.support.waiting import wait_for

# Leaves a grandchild that has its own session, no parent and no environment, and that ignores SIGTERM.
LEAVES_AN_ORPHAN = """
import os, pathlib, signal, subprocess, sys, time
if os.fork() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    orphan = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True, env={})
    pathlib.Path("orphan.new").write_text(str(orphan.pid))
    time.sleep(0.5)
    os._exit(0)
os.wait()
os.rename("orphan.new", "orphan")
while not os.path.exists("finish"):
    time.sleep(0.05)
sys.exit(3)
"""

OWNER = """
import os, pathlib, sys, time
from airflow_provider_rayxla.local.process import Process
process = Process("parent", [sys.executable, "-c", sys.argv[1]], env=os.environ, folder=pathlib.Path.cwd())
time.sleep(120)
"""


def start(folder):
    return Process("parent", [sys.executable, "-c", LEAVES_AN_ORPHAN], env=os.environ, folder=folder)


def orphan_in(folder):
    wait_for((folder / "orphan").exists, "the orphan to start")
    return psutil.Process(int((folder / "orphan").read_text()))


def test_kill_ends_an_orphaned_grandchild_and_spares_a_stranger(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, cwd=tmp_path) as stranger:
        process = start(tmp_path)
        orphan = orphan_in(tmp_path)
        assert orphan in working_in(tmp_path)

        process.kill()

        assert [found.pid for found in working_in(tmp_path)] == [stranger.pid]
        stranger.communicate(b"\n")


def test_a_command_that_exits_takes_its_orphans_with_it(tmp_path):
    process = start(tmp_path)
    orphan = orphan_in(tmp_path)

    (tmp_path / "finish").touch()

    assert process.wait() == 3
    assert not alive([orphan])


def test_nothing_outlives_an_owner_that_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OWNER, LEAVES_AN_ORPHAN], cwd=tmp_path) as owner:
        orphan_in(tmp_path)
        owner.kill()

    wait_for(lambda: not working_in(tmp_path), "the owner's processes to end", timeout=30)


def test_a_service_that_dies_while_starting_shows_its_log_and_leaves_nothing(tmp_path):
    class Doomed(Service):
        def launch(self):
            self._spawn("healthy", [sys.executable, "-c", "import time; time.sleep(120)"], os.environ)
            self._spawn("doomed", [sys.executable, "-c", "raise SystemExit('no such disk')"], os.environ)

        def wait_until_ready(self):
            self._wait(lambda: False, "an answer")

    with pytest.raises(ServiceError, match=r"(?s)doomed exited with status 1.*no such disk"):
        Doomed(tmp_path).start()

    assert not working_in(tmp_path)
