"""`rayxla demo`, run as a user runs it: from a wheel that is installed outside the checkout."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from airflow_provider_rayxla.local.isolation import GUARDS, is_foreign
from tests.support.interpreters import NOT_IN_THE_DEMO_EXTRA, python_with_wheel
from tests.support.network_watch import can_trace, read_contacts, traced
from tests.support.processes import alive, working_in
from tests.support.waiting import wait_for

pytestmark = pytest.mark.services

COMMAND = [Path(sys.executable).with_name("rayxla"), "demo"]


@contextmanager
def running(command, folder):
    """The demo's process, and the file that it prints to. All that it starts works under `folder / "tmp"`."""
    (folder / "tmp").mkdir()
    # As in a user's shell: the demo has to bring its own guards.
    env = {name: value for name, value in os.environ.items() if name not in GUARDS and not is_foreign(name)}
    env["TMPDIR"] = str(folder / "tmp")
    output = folder / "output"
    with output.open("w") as file:
        demo = subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        yield demo, output
    finally:
        demo.terminate()
        demo.wait()


@dataclass
class Finished:
    status: int
    output: str
    left_behind: list
    contacts: set | None

    def result(self, run):
        block = re.search(rf"Result of the {run} run\n((?:  .*\n)+)", self.output)
        assert block, self.output
        return dict(re.split(r" {2,}", line.strip(), maxsplit=1) for line in block[1].splitlines())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    trace = folder / "trace" if can_trace(folder) else None
    command = [python_with_wheel(folder / "python", *NOT_IN_THE_DEMO_EXTRA), *COMMAND]
    with running(traced(command, trace) if trace else command, folder) as (demo, output):
        status = demo.wait()
        left_behind = working_in(folder / "tmp")
    return Finished(status, output.read_text(), left_behind, read_contacts(trace) if trace else None)


def test_the_demo_succeeds_and_shows_each_tasks_progress(finished):
    assert finished.status == 0, finished.output
    for task, runs in (("preprocess", 3), ("check", 2), ("train", 2), ("score", 2)):
        assert len(re.findall(rf"{task} +-> success", finished.output)) == runs, finished.output
    assert re.search(r"s  train +\w", finished.output), finished.output


@pytest.mark.parametrize("run", ["first", "second"])
def test_the_model_predicts_delays_of_held_out_flights(finished, run):
    result = finished.result(run)

    assert float(result["held-out AUC"].split()[0]) >= 0.68
    assert result["checkpoint"].startswith("s3://")


def test_the_second_run_submits_no_preprocessing_job(finished):
    first, second = finished.result("first"), finished.result("second")
    first_jobs, second_jobs = (result["jobs that Ray ran"].split(", ") for result in (first, second))

    assert (first["cache"], second["cache"]) == ("miss", "hit")
    assert first["preprocessing job"] in first_jobs
    assert second["preprocessing job"] == "none"
    assert [job.split("-")[1] for job in second_jobs if "score" not in job] == ["train"]
    assert second["dataset"] == first["dataset"]


def test_the_second_model_starts_from_the_champion_and_is_compared_with_it(finished):
    assert finished.result("first")["promotion"] == "version 1"
    assert f"Warm start from {finished.result('first')['checkpoint']}" in finished.output
    assert "against the champion's 0." in finished.output


def test_the_promoted_model_answers_for_raw_flights_as_its_batch_job_does(finished):
    assert finished.result("third")["predictor()"] == "equal to the batch job for all 1,000 flights"


def test_a_file_in_another_unit_is_stopped_before_training(finished):
    result = finished.result("fourth")

    assert result["stopped"].startswith("s3://raw/flights/2014-01.csv: 'arr_delay' has a ")
    assert result["training"] == "did not start"


def test_the_demo_stays_on_loopback(finished):
    if finished.contacts is None:
        pytest.skip("strace is missing, or may not trace here, so the demo's connections were not watched")

    assert "raylet" in {contact.process for contact in finished.contacts}, "the watch missed the demo's descendants"
    assert {contact for contact in finished.contacts if not contact.is_local} == set()


def test_the_demo_leaves_no_process(finished):
    assert finished.left_behind == []


def ray_is_starting(processes, output):
    return any(process.info["name"] == "gcs_server" for process in processes)


def a_task_is_running(processes, output):
    return "-> running" in output


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        (ray_is_starting, signal.SIGTERM),
        (ray_is_starting, signal.SIGINT),
        pytest.param(a_task_is_running, signal.SIGINT, marks=pytest.mark.long),
    ],
)
def test_an_interrupted_demo_leaves_nothing(tmp_path, moment, number):
    with running(COMMAND, tmp_path) as (demo, output):

        def reached():
            assert demo.poll() is None, output.read_text()
            return moment(working_in(tmp_path / "tmp"), output.read_text())

        wait_for(reached, moment.__name__, timeout=300)
        descendants = psutil.Process(demo.pid).children(recursive=True)
        # To the whole group, as a terminal sends Ctrl-C.
        os.killpg(demo.pid, number)

        assert demo.wait(timeout=60) == 128 + number, output.read_text()
        assert alive(descendants) + working_in(tmp_path / "tmp") == []
        assert list((tmp_path / "tmp").iterdir()) == []
