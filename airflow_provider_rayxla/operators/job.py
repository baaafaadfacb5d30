"""Running any command as a Ray job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.operators.base import BaseRayOperator
from airflow_provider_rayxla.planning.arguments import ENTRYPOINT_FIELDS, Arguments
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.task import Watch

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.task_try import TaskTry
    from airflow_provider_rayxla.jobs.packaging.environment import Environment, Submission
    from airflow_provider_rayxla.planning.plan import Plan


class BaseEntrypointOperator(BaseRayOperator):
    """A job whose entrypoint does the work itself, and so may ask for resources.

    :param entrypoint_num_cpus: CPUs that Ray reserves for the command or function.
    :param entrypoint_num_gpus: GPUs that Ray reserves for it.
    :param entrypoint_memory: Memory that Ray reserves for it, in bytes.
    :param entrypoint_resources: Custom resources that Ray reserves for it, by name.
    """

    def __init__(
        self,
        *,
        entrypoint_num_cpus: float | str | None = None,
        entrypoint_num_gpus: float | str | None = None,
        entrypoint_memory: int | str | None = None,
        entrypoint_resources: dict[str, float] | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.entrypoint_num_cpus = entrypoint_num_cpus
        self.entrypoint_num_gpus = entrypoint_num_gpus
        self.entrypoint_memory = entrypoint_memory
        self.entrypoint_resources = entrypoint_resources


class RayJobOperator(BaseEntrypointOperator):
    """Runs a command as a Ray job, and returns its `job_id`. It needs no store.

    :param entrypoint: A shell command, or a list that no shell interprets.
    :param wait_for_completion: With `False`, the task ends once the job is submitted.
    """

    template_fields: Sequence[str] = (
        "entrypoint",
        "wait_for_completion",
        *ENTRYPOINT_FIELDS,
        *BaseRayOperator.template_fields,
    )

    def __init__(
        self, *, entrypoint: str | Sequence[str], wait_for_completion: bool | str = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.entrypoint = entrypoint
        self.wait_for_completion = wait_for_completion

    def plan(self, task_try: TaskTry, environment: Environment) -> Plan:
        from airflow_provider_rayxla.planning import command

        return command.plan(Arguments(self), environment)

    def submission(self, plan: Plan, watch: Watch) -> Submission:
        assert plan.command is not None
        return plan.environment.command_job(plan.command, watch)

    def finish(self, context: Any, value: Any, job_id: str | None) -> Json:
        return {"job_id": job_id}
