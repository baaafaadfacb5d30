"""`@task.ray`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from airflow_provider_rayxla.hooks.secret_names import known_secrets
from airflow_provider_rayxla.operators.job import BaseEntrypointOperator
from airflow_provider_rayxla.operators.store_base import BaseStoreJobOperator
from airflow_provider_rayxla.planning.arguments import ENTRYPOINT_FIELDS
from airflow_provider_rayxla.protocol.secrets import refuse_secret_result

if TYPE_CHECKING:
    from airflow_provider_rayxla.planning.plan import Inputs, Plan


class RayFunctionOperator(DecoratedOperator, BaseEntrypointOperator, BaseStoreJobOperator):
    """Runs a Python function as a Ray job, and returns its value.

    The function must do its own imports in its body, and its arguments and its value must be JSON.
    """

    custom_operator_name = "@task.ray"
    template_fields: Sequence[str] = ("op_args", "op_kwargs", *ENTRYPOINT_FIELDS, *BaseStoreJobOperator.template_fields)
    template_fields_renderers = BaseStoreJobOperator.template_fields_renderers

    def plan_job(self, inputs: Inputs, context: Any) -> Plan:
        from airflow_provider_rayxla.planning import function, secret_arguments

        plan = function.plan(inputs, context)
        # The function's source is stored too, and so are values of the context, such as `params`, that it asks for.
        stored = {"source": plan.identity["source"], "keywords": plan.identity["kwargs"]}
        secret_arguments.refuse_in_value("function", stored, known_secrets(), self.public_names())
        return plan

    def finish(self, context: Any, value: Any, job_id: str | None) -> Any:
        if self.do_xcom_push:
            refuse_secret_result(value, known_secrets(), self.public_names())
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
