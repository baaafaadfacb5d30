"""The bases of the operators that use the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Asset, BaseOperator

from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.hooks.secret_names import airflow_secrets, known_secrets
from airflow_provider_rayxla.operators.base import BaseRayOperator, Duration
from airflow_provider_rayxla.planning.arguments import Arguments, as_bool, as_names, as_seconds, as_text
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.task import TaskRef, Watch

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.task_try import TaskTry
    from airflow_provider_rayxla.hooks.store import StoreConnection
    from airflow_provider_rayxla.jobs.packaging.environment import Environment, Submission
    from airflow_provider_rayxla.planning.plan import Inputs, Plan
    from airflow_provider_rayxla.store.datasets.dataset import Dataset
    from airflow_provider_rayxla.store.root import Store

Code = str | Callable[..., Any]

# The XCom key under which the UI finds the result when `do_xcom_push` is false.
_SHOWN_KEY = "rayxla_result"


class UsesStore:
    """Opens the store that the `store` argument names, through the task's connections.

    :param store: A prefix in S3 or GCS, or a shared directory. `None` takes `[rayxla] store` from Airflow's
        configuration.
    :param aws_conn_id: Airflow's connection to S3. `None` uses the credentials of its environment.
    :param gcp_conn_id: The same for [GCS](connections.md#gcs).
    """

    store: str | None
    aws_conn_id: str | None
    gcp_conn_id: str | None
    source_conn_id: str | None = None
    # The URIs, paths and aliases that this try has read and written.
    _reads: Sequence[str] = ()
    _writes: Sequence[str] = ()

    @cached_property
    def store_connection(self) -> StoreConnection:
        from airflow_provider_rayxla.hooks.store import StoreConnection

        names = ("aws_conn_id", "gcp_conn_id", "source_conn_id")
        return StoreConnection(*(Arguments(self).optional(name, as_text) for name in names))

    def open_store(self) -> Store:
        return self.store_connection.open(Arguments(self).optional("store", as_text))

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        from airflow_provider_rayxla.execution import lineage

        return lineage.operator_lineage(self, task_instance, self._reads, self._writes)

    def public_names(self: Any) -> str:
        """Names that anyone who can see the task can see too. A password that is part of one is not searched for."""
        return " ".join([self.open_store().root, self.dag_id, self.task_id])

    def returning(self: Any, context: Any, result: Json) -> Json:
        """Push each key of the result as an XCom of its own, and add the result to the events of the task's outlets."""
        result = xcom.checked_result(result)
        if self.do_xcom_push and not self.multiple_outputs:
            for key, item in result.items():
                context["ti"].xcom_push(key, item)
        if not self.do_xcom_push:
            context["ti"].xcom_push(_SHOWN_KEY, result)
        for outlet in self.outlets:
            if isinstance(outlet, Asset):
                context["outlet_events"][outlet].extra.update(result)
        return result


class BaseStoreOperator(UsesStore, BaseOperator):
    """An operator that works on the store alone, with no job."""

    template_fields: Sequence[str] = ("store", "aws_conn_id", "gcp_conn_id")

    def __init__(
        self,
        *,
        store: str | None = None,
        aws_conn_id: str | None = "aws_default",
        gcp_conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.store = store
        self.aws_conn_id = aws_conn_id
        self.gcp_conn_id = gcp_conn_id


class BaseStoreJobOperator(UsesStore, BaseRayOperator):
    """A job that talks to its task through the store. A subclass supplies its `planner` and its `result_type`.

    :param forward_credentials: Send Airflow's keys with the job, where [others can read
        them](connections.md#the-store).
    :param imports: Modules that each of the job's processes imports before your code.
    :param orphan_timeout: A job that no task has watched for this long ends itself.
    """

    # The keys of the result that name what the job made.
    products: ClassVar[Sequence[str]] = ()
    template_fields: Sequence[str] = (
        *BaseRayOperator.template_fields,
        *("store", "aws_conn_id", "gcp_conn_id", "forward_credentials", "imports", "orphan_timeout"),
    )

    def __init__(
        self,
        *,
        store: str | None = None,
        aws_conn_id: str | None = "aws_default",
        gcp_conn_id: str | None = None,
        forward_credentials: bool | str = False,
        imports: Sequence[str] | None = None,
        orphan_timeout: Duration = timedelta(hours=1),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.store = store
        self.aws_conn_id = aws_conn_id
        self.gcp_conn_id = gcp_conn_id
        self.forward_credentials = forward_credentials
        self.imports = imports
        self.orphan_timeout = orphan_timeout

    def read_environment(self, base: Path, working_dir: str | None, runtime_env: Json) -> Environment:
        from airflow_provider_rayxla.jobs.packaging.environment import Environment

        environment = Environment.of(base, working_dir, runtime_env, airflow_secrets())
        for note in environment.notes():
            self.log.info("[rayxla] %s", note)
        return environment

    def planner(self, inputs: Inputs) -> Plan:
        raise NotImplementedError

    def result_type(self) -> type:
        raise NotImplementedError

    def plan_job(self, inputs: Inputs, context: Any) -> Plan:
        return self.planner(inputs)

    def plan(self, task_try: TaskTry, environment: Environment) -> Plan:
        from airflow_provider_rayxla.execution import lineage
        from airflow_provider_rayxla.planning import facts, secret_arguments
        from airflow_provider_rayxla.planning.plan import Inputs

        given, store, record = Arguments(self), self.open_store(), task_try.record
        inputs = Inputs(given, environment, store, task_try.task, record, self.log, task_try.earlier_error())
        secret_arguments.refuse_in_arguments(given, self.template_fields, known_secrets(), self.public_names())
        plan = self.plan_job(inputs, task_try.context)
        if plan.spec is not None:
            # An evaluation runs the model's archived code, and uploads working_dir only for a DataModule of its own.
            uploads_code = any(uri.startswith(store.uri("code", "")) for uri in plan.uploads)
            files = plan.environment.files or (environment.files if uploads_code else {})
            secret_arguments.refuse_in_code(files, known_secrets(), self.public_names())
        self._reads = record.reads = lineage.few(inputs.seen.reads)
        self._facts = facts.of_task(inputs, self.template_fields)
        instance_id = str(getattr(task_try.context["ti"], "id", ""))
        xcom.push(task_try.context, xcom.FACTS_KEY, {**to_json(self._facts), "instance_id": instance_id})
        if inputs.seen.dataset:
            self.show_dataset(task_try.context, inputs.seen.dataset)
        imports = list(dict.fromkeys([*plan.imports, *given.read("imports", as_names)]))
        return replace(plan, identity={**plan.identity, "imports": imports, "store": store.root}, imports=imports)

    def show_dataset(self, context: Any, dataset: Dataset) -> None:
        from airflow_provider_rayxla.planning import facts

        xcom.push(context, xcom.DATA_KEY, to_json(facts.of_dataset(dataset)))

    def resume(self, task_try: TaskTry) -> None:
        self._reads = task_try.record.reads

    def watch(self, task: TaskRef, plan: Plan, deadline: float | None) -> Watch:
        return replace(
            super().watch(task, plan, deadline),
            store=self.open_store().root,
            aws_conn_id=self.store_connection.aws_conn_id,
            aws_conn_found=self.store_connection.uses_aws_connection(self.open_store()),
            gcp_conn_id=self.store_connection.gcp_conn_id,
            orphan_timeout=Arguments(self).read("orphan_timeout", as_seconds),
            forwarded=Arguments(self).read("forward_credentials", as_bool),
        )

    def submission(self, plan: Plan, watch: Watch) -> Submission:
        from airflow_provider_rayxla.store.backends.storage import in_parallel

        assert plan.spec is not None
        store = self.open_store()
        access = self.store_connection.for_job(store, bool(watch.forwarded))
        store.prove_conditional_writes()
        for note in plan.notes:
            self.log.info("[rayxla] %s", note)
        in_parallel(lambda uri: store.put(uri, plan.uploads[uri]), plan.uploads, threads=8)
        return plan.environment.store_job(store, plan.spec, watch, access, plan.imports, plan.stall_timeout)

    def finish(self, context: Any, value: Any, job_id: str | None) -> Any:
        self.log.info("[rayxla] %s", from_json(self.result_type(), value))
        self._writes = [value[key] for key in self.products]
        return self.returning(context, {**value, "job_id": job_id})


class BaseDeviceOperator(BaseStoreJobOperator):
    """A job that runs a model on workers with devices.

    :param device: `xla-cpu`, `tpu`, `neuron`, `cpu` or `gpu`. See [devices](devices.md).
    :param num_workers: How many workers run the model. [Devices](devices.md#devices) says what one worker is.
    :param devices_per_worker: How many devices each worker drives. `None` takes the usual number for the `device`.
    :param resources_per_worker: Ray resources that each worker asks for, beside those of the `device`.
    :param scaling_kwargs: For Ray's `ScalingConfig`, such as `topology`.
    :param stall_timeout: A job that makes no progress for this long fails.
    """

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

    def plan_job(self, inputs: Inputs, context: Any) -> Plan:
        return replace(self.planner(inputs), stall_timeout=inputs.given.optional("stall_timeout", as_seconds))
