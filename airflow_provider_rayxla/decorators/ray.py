"""`@task.ray`."""

from collections.abc import Callable, Sequence
from typing import Any

from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from airflow_provider_rayxla.operators.job import BaseEntrypointOperator
from airflow_provider_rayxla.operators.store_base import BaseStoreJobOperator
from airflow_provider_rayxla.planning import function
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.resources import ENTRYPOINT_FIELDS


class RayFunctionOperator(DecoratedOperator, BaseEntrypointOperator, BaseStoreJobOperator):
    """Runs a self-contained function as the driver of a Ray job. Its arguments and its return value are JSON."""

    custom_operator_name = "@task.ray"
    template_fields: Sequence[str] = ("op_args", "op_kwargs", *ENTRYPOINT_FIELDS, *BaseStoreJobOperator.template_fields)
    template_fields_renderers = BaseStoreJobOperator.template_fields_renderers

    def plan_job(self, inputs: Inputs, context: Any) -> Plan:
        return function.plan(inputs, context)

    def finish(self, context: Any, value: Any, job_id: str | None) -> Any:
        return value


def ray_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> Any:
    """What Airflow registers as `task.ray`. It takes the arguments of `RayFunctionOperator`."""
    return task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=RayFunctionOperator,
        **kwargs,
    )
