"""An operator's planning, and what it writes for its job, with no Airflow and no Ray."""

from types import SimpleNamespace
from unittest import mock

from airflow_provider_rayxla.protocol.task import Record, TaskRef
from airflow_provider_rayxla.store.job_files import JobFiles


def recording(operator):
    """The operator's class, with a log whose calls `logged` reads."""
    return type(operator.__name__, (operator,), {"log": mock.Mock()})


def logged(operator):
    calls = (call for call in operator.log.method_calls if call[0] in ("info", "warning"))
    return "\n".join(call.args[0] % call.args[1:] for call in calls)


def plan_of(operator, environment, record=None, earlier_error=None, xcom=None, context=()):
    """`xcom` is a dict that takes what planning pushes. `context` has more of Airflow's, such as `logical_date`."""
    context = {"ti": SimpleNamespace(xcom_push=({} if xcom is None else xcom).__setitem__), **dict(context)}
    when = context.get("logical_date")
    task = TaskRef("d", "r", operator.task_id, logical_date=when and when.isoformat())
    task_try = SimpleNamespace(
        task=task, record=record or Record(0), context=context, earlier_error=lambda: earlier_error
    )
    return operator.plan(task_try, environment)


def files_of(operator, plan):
    watch = operator.watch(TaskRef("d", "r", operator.task_id), plan, None)
    operator.submission(plan, watch)
    return JobFiles(operator.open_store(), watch.job_id)
