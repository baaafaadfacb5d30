"""Seeded histories of one task instance, through the operator itself: tries, Clears, edits and jobs that end."""

import random
from unittest import mock

import pytest

from airflow_provider_rayxla import RayJobOperator
from tests.released.task_instance import TaskInstance, idle_ray

SUCCEEDED = {"succeeded": True, "error": None}


class History:
    """What a person who watched the task would know, beside the task's own state."""

    def __init__(self, ray, folder):
        self.ray, self.folder = ray, folder
        self.state, self.tries, self.max_tries, self.edits = {}, 0, 1, 0
        self.job, self.cleared, self.delivered = None, False, False

    def end_job(self, status):
        """With no status, the cluster forgets the job, as after a restart of its head."""
        if self.ray.statuses.get(self.job) == "RUNNING":
            self.ray.statuses[self.job] = status

    def clear(self):
        self.max_tries, self.cleared = self.max_tries + 1, True

    def edit(self):
        self.edits += 1

    def _command_of(self, job):
        return next(request["entrypoint"] for request in self.ray.requests if request["submission_id"] == job)

    def run_try(self, *, stays):
        """A try that `stays` sees its job succeed. Any other dies while it is deferred."""
        self.tries += 1
        command, status = f"run {self.edits}", self.ray.statuses.get(self.job)
        same = self.job and self._command_of(self.job) == command
        # A Clear asks for new work, but not in place of a result that was never handed over.
        good = {"RUNNING": not self.cleared, "SUCCEEDED": not (self.cleared and self.delivered)}.get(status)
        instance = TaskInstance(self.folder, "run", self.state, try_number=self.tries, max_tries=self.max_tries)
        operator = RayJobOperator(task_id="task", entrypoint=command, deferrable=True)
        submitted = len(self.ray.requests)

        if same and good and status == "SUCCEEDED":
            result = instance.execute(operator)
        else:
            result, watch = None, instance.defer(operator)["kwargs"]["watch"]
            if stays:
                self.ray.statuses[instance.xcom["job_id"]] = "SUCCEEDED"
                result = instance.resume(operator, "execute_complete", {"watch": watch, "outcome": SUCCEEDED})

        job = instance.xcom["job_id"]
        assert (job == self.job, len(self.ray.requests) - submitted) == ((True, 0) if same and good else (False, 1))
        assert self._command_of(job) == command, "the task stands for a job of other arguments"
        assert result is None or result["job_id"] == job
        self.state, self.job, self.cleared, self.delivered = instance.state, job, False, result is not None


@pytest.fixture(scope="module")
def ray():
    with idle_ray() as ray, pytest.MonkeyPatch.context() as patch, mock.patch("time.sleep"):
        patch.setenv("AIRFLOW_CONN_RAY_DEFAULT", f'{{"conn_type": "ray", "host": "{ray.url}"}}')
        yield ray


@pytest.mark.parametrize("seed", range(12))
def test_two_jobs_never_run_at_once_and_good_work_is_never_thrown_away(seed, ray, tmp_path):
    ray.statuses.clear()
    ray.overlaps.clear()
    chance, history = random.Random(seed), History(ray, tmp_path)
    events = [
        *[lambda: history.run_try(stays=chance.random() < 0.3)] * 4,
        lambda: history.end_job(chance.choice(["SUCCEEDED", "SUCCEEDED", "FAILED", "STOPPED", None])),
        history.clear,
        history.edit,
    ]

    for _ in range(30):
        chance.choice(events)()

    assert ray.statuses and ray.overlaps == []
