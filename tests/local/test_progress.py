from itertools import count
from types import SimpleNamespace
from unittest import mock

from airflow_provider_rayxla.local import progress


def test_a_run_that_is_silent_says_what_it_waits_for(monkeypatch):
    seconds, said, stack = count(step=15), [], mock.Mock()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(seconds), sleep=lambda _: None))
    task = {"task_id": "train", "state": "deferred", "try_number": 1, "start_date": ""}
    stack.airflow.run_state.side_effect = [*["running"] * 6, "success"]
    stack.airflow.task_instances.side_effect = [*[[]] * 3, *[[task]] * 4]
    stack.airflow.task_log_records.return_value = []
    stack.airflow.xcom.return_value = {"phase": "starting workers"}

    assert progress.RunFollower(stack, "dag", "run", said.append).follow()
    assert [" ".join(line.split()) for line in said] == [
        "Waiting for Airflow's scheduler to start the next task.",
        "train -> deferred",
        "train ... its Ray job: starting workers",
    ]
