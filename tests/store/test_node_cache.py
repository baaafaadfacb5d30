"""The cache on a node's disk, with real processes that use it at the same time and that are killed."""

import os
import subprocess
import sys
import time

import pytest

from airflow_provider_rayxla.store import node_cache

START = """
import os, pathlib, random, signal, sys, time
from airflow_provider_rayxla.store import node_cache

log = pathlib.Path(sys.argv[1])
files = node_cache.BoundedCache("files", (".bin",), "TEST_CACHE_BYTES", 1 << 20)

def write(path):
    # Two processes that wrote one entry at the same time would both create this marker.
    marker = log.with_name(path.name + ".writing")
    marker.touch(exist_ok=False)
    with log.open("a") as file:
        print(path.name, file=file)
    time.sleep(0.002)
    (path / "data" if path.is_dir() else path).write_bytes(b"x" * 100)
    marker.unlink()

def die(path):
    (path / "data" if path.is_dir() else path).write_bytes(b"half")
    os.kill(os.getpid(), signal.SIGKILL)

print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv(node_cache.FOLDER_VARIABLE, str(tmp_path / "node"))
    return tmp_path / "node"


@pytest.fixture
def run(node, tmp_path):
    """Runs code in several processes that begin together, and returns their exit codes."""

    def run(code, processes=1):
        command = [sys.executable, "-c", START + code, str(tmp_path / "log")]
        started = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(processes)]
        for process in started:
            with process.stdout:
                process.stdout.readline()
        for process in started:
            process.stdin.close()
        return [process.wait(120) for process in started]

    return run


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_processes_make_each_entry_once_and_leave_no_lock(run, node, tmp_path):
    code = """
for name in "abc":
    assert len((node_cache.made_once("folders", name, write) / "data").read_bytes()) == 100
    assert len(files.file(name + ".bin", pathlib.Path.exists, write).path.read_bytes()) == 100
"""
    assert run(code, processes=4) == [0] * 4

    assert len((tmp_path / "log").read_text().split()) == 6
    assert files_in(node / "files") == ["a.bin", "b.bin", "c.bin", "used"]
    assert files_in(node / "folders") == ["a.files", "a/data", "b.files", "b/data", "c.files", "c/data"]


def test_what_a_process_holds_stays_while_others_release_and_evict_and_then_nothing_is_left(run, node, monkeypatch):
    monkeypatch.setenv("TEST_CACHE_BYTES", "250")
    code = """
for _ in range(60):
    folder = node_cache.made_once("folders", random.choice("ab"), write)
    held = files.file(random.choice("abcdefgh") + ".bin", pathlib.Path.exists, write)
    time.sleep(0.001)
    assert (folder / "data").read_bytes() == held.path.read_bytes() == b"x" * 100
    node_cache.release(folder)
"""
    assert run(code, processes=4) == [0] * 4

    assert list((node / "folders").iterdir()) == []
    assert {path.suffix for path in (node / "files").iterdir()} == {".bin", ""}
    assert len(list((node / "files").glob("*.bin"))) < 8


@pytest.mark.parametrize(
    "killed",
    [
        "node_cache.made_once('folders', 'a', die)",
        "files.file('a.bin', pathlib.Path.exists, die)",
        "with files.temporary_file() as path: die(path)",
        "die(node_cache.private_folder())",
    ],
)
def test_the_next_process_removes_what_a_killed_one_left(run, node, killed):
    assert run(killed) == [-9]
    assert files_in(node)

    assert run("node_cache.release(node_cache.made_once('folders', 'b', write)); node_cache.private_folder()") == [0]

    assert files_in(node) == []


def test_a_failed_download_leaves_nothing(node):
    def fail(folder):
        (folder / "half").touch()
        raise ConnectionError

    with pytest.raises(ConnectionError):
        node_cache.made_once("folders", "a", fail)

    assert list((node / "folders").iterdir()) == []


def test_a_folder_goes_after_a_day_unless_a_process_holds_it(run, node):
    assert run("node_cache.made_once('folders', 'unused', write)") == [0]
    held = node_cache.made_once("folders", "held", lambda folder: None)
    for name in ("unused", "held"):
        os.utime(node / "folders" / name, (time.time() - 25 * 3600,) * 2)

    node_cache.release(node_cache.made_once("folders", "new", lambda folder: None))

    assert sorted(path.name for path in (node / "folders").iterdir()) == ["held", "held.files"]
    node_cache.release(held)
