"""The bases of the operators that use the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, BaseOperator

from airflow_provider_rayxla.operators.base import BaseRayOperator, Duration, Plan
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.shape import Shape

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.job import Job
    from airflow_provider_rayxla.execution.task_try import Attempt
    from airflow_provider_rayxla.execution.watcher import Watch
    from airflow_provider_rayxla.hooks.store import StoreConnection
    from airflow_provider_rayxla.jobs.packaging.environment import Environment, Submission
    from airflow_provider_rayxla.store.root import Store

Code = str | Callable[..., Any]

# Where the UI finds a result that is not pushed as the return value.
_SHOWN_KEY = "rayxla_result"


class UsesStore:
    """Opens the store that the `store` and `aws_conn_id` arguments name."""

    store: str | None
    aws_conn_id: str | None

    @cached_property
    def store_connection(self) -> StoreConnection:
        from airflow_provider_rayxla.hooks.store import StoreConnection

        return StoreConnection(arguments.optional_text("aws_conn_id", self.aws_conn_id))

    def open_store(self) -> Store:
        return self.store_connection.open(arguments.optional_text("store", self.store))

    def returning(self: Any, context: Any, result: Json) -> Json:
        """Push each key of the result singly, and give the result to the events of the task's own outlets."""
        for key, item in result.items() if self.do_xcom_push and not self.multiple_outputs else ():
            context["ti"].xcom_push(key, item)
        if not self.do_xcom_push:
            context["ti"].xcom_push(_SHOWN_KEY, result)
        for outlet in self.outlets:
            if isinstance(outlet, Asset):
                context["outlet_events"][outlet].extra.update(result)
        return result


class BaseStoreOperator(UsesStore, BaseOperator):
    """An operator that works on the store alone, with no job."""

    template_fields: Sequence[str] = ("store", "aws_conn_id")

    def __init__(self, *, store: str | None = None, aws_conn_id: str | None = "aws_default", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.store = store
        self.aws_conn_id = aws_conn_id


class BaseStoreJobOperator(UsesStore, BaseRayOperator):
    template_fields: Sequence[str] = (
        *BaseRayOperator.template_fields,
        *("store", "aws_conn_id", "forward_credentials", "imports", "orphan_timeout"),
    )

    def __init__(
        self,
        *,
        store: str | None = None,
        aws_conn_id: str | None = "aws_default",
        forward_credentials: bool | str = False,
        imports: Sequence[str] | None = None,
        orphan_timeout: Duration = timedelta(hours=1),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.store = store
        self.aws_conn_id = aws_conn_id
        self.forward_credentials = forward_credentials
        self.imports = imports
        self.orphan_timeout = orphan_timeout

    def reference(self, environment: Environment, name: str) -> str | None:
        """The argument `name` as a checked `module:attribute`, or None if it is not set."""
        value = getattr(self, name)
        if arguments.unset(value):
            return None
        return environment.locate(arguments.as_reference(name, value), name, callable(value))

    def job_plan(
        self,
        kind: str,
        environment: Environment,
        identity: Json,
        params: Callable[[], Json],
        *,
        stall_timeout: float | None = None,
        more_imports: Sequence[str] = (),
        wants: dict[str, float] | None = None,
        **options: Any,
    ) -> Plan:
        """The plan for a job of `kind`. `params` is called only if the job is submitted, so it may upload."""
        store = self.open_store()
        imports = list(dict.fromkeys([*more_imports, *arguments.as_names("imports", self.imports)]))
        orphan_timeout = arguments.as_seconds("orphan_timeout", self.orphan_timeout)
        forward = arguments.as_bool("forward_credentials", self.forward_credentials)

        def prepare(job: Job, watch: Watch) -> Submission:
            assert job.files is not None and watch.startup_timeout is not None
            spec = JobSpec(
                kind=kind,
                job_id=job.job_id,
                params=params(),
                imports=imports,
                startup_timeout=watch.startup_timeout,
                orphan_timeout=orphan_timeout,
                stall_timeout=stall_timeout,
            )
            return environment.store_job(spec, job.files, watch, self.store_connection.job_environment(forward))

        watch = {
            "store": store.root,
            "aws_conn_id": self.store_connection.aws_conn_id,
            "orphan_timeout": orphan_timeout,
            "wants": wants or {},
        }
        return Plan({**identity, "imports": imports, "store": store.root}, prepare, watch=watch, **options)

    def finish(self, attempt: Attempt, value: Any, job_id: str | None) -> Any:
        return self.returning(attempt.context, {**value, "job_id": job_id})


class BaseDeviceOperator(BaseStoreJobOperator):
    """A job that runs a model on workers with devices."""

    template_fields: Sequence[str] = (
        *BaseStoreJobOperator.template_fields,
        *("device", "num_workers", "devices_per_worker", "resources_per_worker", "scaling_kwargs", "stall_timeout"),
    )

    def __init__(
        self,
        *,
        device: str,
        num_workers: int | str = 1,
        devices_per_worker: int | str | None = None,
        resources_per_worker: dict[str, float] | str | None = None,
        scaling_kwargs: Json | str | None = None,
        stall_timeout: Duration | None = timedelta(hours=1),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.device = device
        self.num_workers = num_workers
        self.devices_per_worker = devices_per_worker
        self.resources_per_worker = resources_per_worker
        self.scaling_kwargs = scaling_kwargs
        self.stall_timeout = stall_timeout

    def shape(self, strategy: str = "ddp") -> Shape:
        """The workers to ask for. A combination that cannot work is refused here, before any job starts."""
        from airflow_provider_rayxla.devices import get_device

        resources = arguments.as_dict("resources_per_worker", self.resources_per_worker)
        shape = Shape(
            device=arguments.as_text("device", self.device),
            num_workers=arguments.as_int("num_workers", self.num_workers),
            devices_per_worker=arguments.optional_int("devices_per_worker", self.devices_per_worker),
            strategy=strategy,
            resources_per_worker={
                name: arguments.as_number(f"resources_per_worker[{name!r}]", amount, minimum=0)
                for name, amount in resources.items()
            },
            scaling_kwargs=arguments.as_dict("scaling_kwargs", self.scaling_kwargs),
        )
        return get_device(shape.device).complete(shape)
