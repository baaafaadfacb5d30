"""No secret that Airflow knows reaches its database, and masking changes nothing that a later task uses."""

import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from airflow.sdk import Asset
from airflow.sdk.exceptions import TaskDeferred
from airflow.sdk.execution_time.context import OutletEventAccessors

from airflow_provider_rayxla import PruneStoreOperator, RayJobOperator, errors
from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.execution.failures import as_task_failure
from airflow_provider_rayxla.protocol.progress import Progress, Restart
from tests.support.canaries import found_in_store
from tests.support.clock import Clock
from tests.support.gated import Gated
from tests.support.secrets import masker as masker
from tests.support.simulation import SimulatedTask, Values
from tests.support.tasks import Task

SECRET = "k3y/of 'the' hub"


@pytest.fixture(params=["blocking", "deferred"])
def task(request, tmp_path, monkeypatch):
    return SimulatedTask(Clock(), tmp_path, monkeypatch, deferrable=request.param == "deferred")


def run_in_separate_processes(task, masker, operator=None, **arguments):
    """A task, resumed or not, has read the secret for its arguments. A trigger has not."""
    masker.add_mask(SECRET)
    deferred = task.start(operator, **arguments)
    if not isinstance(deferred, TaskDeferred):
        return deferred
    masker.reset_masker()
    task.event = task.fire(task.load_trigger(deferred.trigger.serialize()[1]))
    masker.add_mask(SECRET)
    return task.resume(task.event)


def everything(task):
    return json.dumps([task.xcom, task.state_store, task.log, getattr(task, "event", None)])


@pytest.mark.parametrize(
    "arguments",
    [
        {"entrypoint": ["login", f"--key={SECRET}"]},
        {"entrypoint": "login", "runtime_env": {"env_vars": {"LOGIN": f"user=me key={SECRET}"}}},
    ],
)
def test_a_command_that_prints_its_secret_and_fails(task, masker, arguments):
    def fail(job):
        job.output += f"trying {SECRET}\n"
        task.clock.after(5, lambda: job.end("FAILED", 1, f"refused: {SECRET}"))

    task.dashboard.on_submit = fail

    with pytest.raises(errors.JobFailedError):
        run_in_separate_processes(task, masker, RayJobOperator, **arguments)

    assert task.xcom["rayxla_error"]["traceback"] == "refused: ***" and "trying ***" in task.log
    assert "k3y" not in everything(task)


def test_a_job_that_quotes_its_secret_in_progress_and_in_its_error(task, masker):
    def fail(job):
        with mock.patch.dict(os.environ, job.request["runtime_env"]["env_vars"]):
            report = Progress(
                detail=SECRET, restarts=[Restart(0, 1, repr(SECRET))], curves={f"loss {SECRET}": [[1, 2]]}
            )
            task.files(job.job_id).write_progress(report)
            task.fail(job, errors.UserCodeError(f"refused: {SECRET}"))

    task.dashboard.on_submit = lambda job: task.clock.after(5, lambda: fail(job))

    with pytest.raises(errors.UserCodeError):
        run_in_separate_processes(task, masker, runtime_env={"env_vars": {"LOGIN": f"key={SECRET}"}})

    assert task.xcom["rayxla_progress"]["curves"] == {"loss ***": [[1, 2]]}
    assert "k3y" not in everything(task) and found_in_store(task.store.storage, task.store.root, ["k3y"]) == []


def test_a_function_that_returns_a_secret_fails_and_no_later_task_gets_stars(task, masker):
    task.dashboard.on_submit = lambda job: task.clock.after(5, lambda: task.succeed(job, {"login": [SECRET]}))

    with pytest.raises(errors.ConfigurationError, match=r"in result\['login'\]\[0\]"):
        run_in_separate_processes(task, masker)

    assert "k3y" not in everything(task)


def test_a_function_returns_what_merely_looks_secret(task, masker):
    value = {"uri": "s3://mlops/a", "team": "mlops", "token": "<s>", "tokens_per_second": 3.5, "at": "s3://lake-2030/"}
    masker.add_mask(["mlops", "lake-2030"])
    task.dashboard.on_submit = lambda job: task.clock.after(5, lambda: task.succeed(job, value))

    assert run_in_separate_processes(task, masker) == value


def test_a_secret_among_a_functions_arguments_is_refused_before_any_job(task, masker):
    with pytest.raises(errors.ConfigurationError, match=r"op_kwargs\['value'\] holds a secret"):
        run_in_separate_processes(task, masker, op_kwargs={"value": SECRET})

    assert "k3y" not in everything(task) and not task.dashboard.jobs


def test_a_result_keeps_its_uris_and_names_and_loses_secrets_in_its_prose(masker):
    masker.add_mask([SECRET, "mlops", "team-2030"])
    kept = {"checkpoint_uri": "s3://mlops/team-2030/a.ckpt", "metrics": {"tokens_per_second": 3, "mlops": 1}}
    pushed, asset = Values(), Asset("scores")
    context = {"ti": SimpleNamespace(xcom_push=pushed.set), "outlet_events": OutletEventAccessors()}
    operator = PruneStoreOperator(task_id="t", older_than=1, outlets=[asset])

    result = operator.returning(context, {**kept, "warning": f"{SECRET} or mlops"})

    assert result == pushed == context["outlet_events"][asset].extra == {**kept, "warning": "*** or ***"}


def test_statistics_keep_a_column_that_looks_secret(masker):
    masker.add_mask([SECRET, "mlops"])
    columns = {"token": {"mean": 1}, "password": {"mean": 2}, "mlops": {"mean": 3}}

    shown = xcom.masked({"uri": "s3://mlops/d.json", "statistics": {**columns, SECRET: {"mean": 4}}})

    assert shown == {"uri": "s3://mlops/d.json", "statistics": {**columns, "***": {"mean": 4}}}


def test_a_long_error_is_not_cut_in_the_middle_of_a_secret(masker):
    masker.add_mask(SECRET)
    pushed = Values()

    with pytest.raises(errors.DataError), as_task_failure({"ti": SimpleNamespace(xcom_push=pushed.set)}):
        raise errors.DataError("x" * 7995 + SECRET, traceback=SECRET + "x" * 7995)

    assert (pushed["rayxla_error"]["message"][-4:], pushed["rayxla_error"]["traceback"][:4]) == ("x***", "***x")


def test_on_real_services_a_deferred_task_neither_shows_nor_returns_a_secret(airflow, ray_cluster, store, tmp_path):
    entrypoint = ["python", "-c", "import os; print('got', os.environ['DB_PASSWORD']); exit(3)"]
    options = {"runtime_env": {"env_vars": {"DB_PASSWORD": "canary-42"}}}
    command = Task(airflow, "RayJobOperator", entrypoint=entrypoint, deferrable=True, **options)
    function = Gated(airflow, ray_cluster, tmp_path, "deferred", value="canary-42", store=store, **options)
    function.open()

    assert "got ***" in command.error()["traceback"]
    assert "got ***" in command.log() and "canary-42" not in command.log()
    assert "result holds a secret" in function.error()["message"]
