"""Running any command as a Ray job."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_provider_rayxla.operators.base import BaseRayOperator, Plan
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.job import Job
    from airflow_provider_rayxla.execution.task_try import Attempt
    from airflow_provider_rayxla.execution.watcher import Watch
    from airflow_provider_rayxla.jobs.packaging.environment import Environment, Submission

RESOURCE_FIELDS = ("entrypoint_num_cpus", "entrypoint_num_gpus", "entrypoint_memory", "entrypoint_resources")


class BaseEntrypointOperator(BaseRayOperator):
    """A job whose entrypoint does the work itself, and so may ask for resources."""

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

    def wanted_resources(self) -> dict[str, float]:
        """The `entrypoint_*` arguments, by Ray's names for the resources."""
        named = zip(("CPU", "GPU", "memory"), RESOURCE_FIELDS, strict=False)
        given = {resource: (field, getattr(self, field)) for resource, field in named}
        for resource, amount in arguments.as_dict("entrypoint_resources", self.entrypoint_resources).items():
            given[resource] = f"entrypoint_resources[{resource!r}]", amount
        return {
            resource: arguments.as_number(field, amount, minimum=0)
            for resource, (field, amount) in given.items()
            if not arguments.unset(amount)
        }


class RayJobOperator(BaseEntrypointOperator):
    """Runs a command as a Ray job, and returns its `job_id`. It needs no store.

    `entrypoint` is a shell command, or a list of arguments that no shell interprets.
    """

    template_fields: Sequence[str] = (
        "entrypoint",
        "wait_for_completion",
        *RESOURCE_FIELDS,
        *BaseRayOperator.template_fields,
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {
        "entrypoint": "bash",
        "entrypoint_resources": "json",
        "runtime_env": "json",
    }

    def __init__(
        self, *, entrypoint: str | Sequence[str], wait_for_completion: bool | str = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.entrypoint = entrypoint
        self.wait_for_completion = wait_for_completion

    def plan(self, attempt: Attempt, environment: Environment) -> Plan:
        given = self.entrypoint
        command = arguments.as_text(
            "entrypoint", shlex.join(map(str, given)) if isinstance(given, list | tuple) else given
        )
        wants = self.wanted_resources()

        def prepare(job: Job, watch: Watch) -> Submission:
            if watch.deadline is None:
                return environment.submission(command, watch, variables={}, with_package=False)
            # With no store there is no lease, so the deadline is all that ends the job when Airflow cannot.
            timed = [
                "exec",
                "python",
                "-m",
                "airflow_provider_rayxla.cluster.runtime.deadline",
                str(watch.deadline),
                command,
            ]
            return environment.submission(shlex.join(timed), watch, variables={}, with_package=True)

        wait = arguments.as_bool("wait_for_completion", self.wait_for_completion)
        return Plan({"entrypoint": command, "wants": wants}, prepare, wait=wait, watch={"wants": wants})

    def finish(self, attempt: Attempt, value: Any, job_id: str | None) -> Json:
        return {"job_id": job_id}
