"""`@task.ray`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from airflow_provider_rayxla.operators.base import Plan
from airflow_provider_rayxla.operators.job import RESOURCE_FIELDS, BaseEntrypointOperator
from airflow_provider_rayxla.operators.store_base import BaseStoreJobOperator
from airflow_provider_rayxla.planning import arguments

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.task_try import Attempt
    from airflow_provider_rayxla.jobs.packaging.environment import Environment


class RayFunctionOperator(DecoratedOperator, BaseEntrypointOperator, BaseStoreJobOperator):
    """Runs a self-contained function as the driver of a Ray job. Its arguments and its return value are JSON."""

    custom_operator_name = "@task.ray"
    template_fields: Sequence[str] = ("op_args", "op_kwargs", *RESOURCE_FIELDS, *BaseStoreJobOperator.template_fields)
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(
        ("op_args", "op_kwargs", "runtime_env", "entrypoint_resources"), "json"
    )

    def plan(self, attempt: Attempt, environment: Environment) -> Plan:
        from airflow_provider_rayxla.jobs.packaging.function_source import source_of

        # Context values such as `ds` go to parameters that name them, but never into a bare `**kwargs`.
        unfilled = list(inspect.signature(self.python_callable).parameters)[len(self.op_args) :]
        keywords = {**{name: attempt.context[name] for name in unfilled if name in attempt.context}, **self.op_kwargs}
        call = {
            "name": self.python_callable.__name__,
            "source": source_of(self.python_callable),
            "args": arguments.as_json("the function's arguments", list(self.op_args)),
            "kwargs": arguments.as_json("the function's keywords", keywords),
        }
        return self.job_plan("function", environment, call, lambda: call, wants=self.wanted_resources())

    def finish(self, attempt: Attempt, value: Any, job_id: str | None) -> Any:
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
