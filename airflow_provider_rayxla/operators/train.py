"""Training a LightningModule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_provider_rayxla.operators.base import Plan
from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator, Code
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DivergedError
from airflow_provider_rayxla.protocol.train import ModelSpec, TrainSpec

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.task_try import Attempt
    from airflow_provider_rayxla.jobs.packaging.environment import Environment
    from airflow_provider_rayxla.store.datasets.dataset import Dataset
    from airflow_provider_rayxla.store.root import Store

_CHOSEN_ELSEWHERE = {
    "accelerator": "device",
    "devices": "devices_per_worker",
    "num_nodes": "num_workers",
    "strategy": "strategy",
}
_XLA_PRECISIONS = ("32-true", "32", "bf16-mixed", "bf16", "bf16-true")


class RayXLATrainOperator(BaseDeviceOperator):
    """Trains a LightningModule on Ray Train workers. A retry resumes from the task instance's latest checkpoint.

    Returns `checkpoint_uri`, `last_checkpoint_uri`, `metrics`, `epoch`, `step`, `resumed_from_step`, `run_uri`,
    `dataset_uri` and `job_id`.
    """

    template_fields: Sequence[str] = (
        *(
            "model",
            "model_kwargs",
            "object_args",
            "dataset",
            "global_batch_size",
            "shuffle",
            "collate",
            "collate_kwargs",
        ),
        *("datamodule", "datamodule_kwargs", "trainer_kwargs", "seed", "strategy", "monitor", "metric_mode"),
        *("checkpoint_every", "keep_checkpoints", "warm_start", "allow_state_change", "resume_from", "resume_on_retry"),
        *("max_failures", "skip_if_unchanged"),
        *BaseDeviceOperator.template_fields,
    )
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(
        (
            *("model_kwargs", "object_args", "dataset", "collate_kwargs", "datamodule_kwargs", "trainer_kwargs"),
            *("warm_start", "resume_from", "runtime_env", "resources_per_worker", "scaling_kwargs"),
        ),
        "json",
    )

    def __init__(
        self,
        *,
        model: Code,
        model_kwargs: Json | str | None = None,
        object_args: Mapping[str, Any] | str | None = None,
        dataset: Any = None,
        global_batch_size: int | str | None = None,
        shuffle: bool | str = True,
        collate: Code | None = None,
        collate_kwargs: Json | str | None = None,
        datamodule: Code | None = None,
        datamodule_kwargs: Json | str | None = None,
        trainer_kwargs: Json | str | None = None,
        seed: int | str = 0,
        strategy: str = "ddp",
        monitor: str | None = None,
        metric_mode: str = "min",
        checkpoint_every: int | timedelta | str | None = timedelta(minutes=10),
        keep_checkpoints: int | str = 3,
        warm_start: Any = None,
        allow_state_change: bool | str = False,
        resume_from: Any = None,
        resume_on_retry: bool | str = True,
        max_failures: int | str = 3,
        skip_if_unchanged: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.model_kwargs = model_kwargs
        self.object_args = object_args
        self.dataset = dataset
        self.global_batch_size = global_batch_size
        self.shuffle = shuffle
        self.collate = collate
        self.collate_kwargs = collate_kwargs
        self.datamodule = datamodule
        self.datamodule_kwargs = datamodule_kwargs
        self.trainer_kwargs = trainer_kwargs
        self.seed = seed
        self.strategy = strategy
        self.monitor = monitor
        self.metric_mode = metric_mode
        self.checkpoint_every = checkpoint_every
        self.keep_checkpoints = keep_checkpoints
        self.warm_start = warm_start
        self.allow_state_change = allow_state_change
        self.resume_from = resume_from
        self.resume_on_retry = resume_on_retry
        self.max_failures = max_failures
        self.skip_if_unchanged = skip_if_unchanged

    def plan(self, attempt: Attempt, environment: Environment) -> Plan:
        store = self.open_store()
        spec = self._spec(attempt, environment, store)
        resumes = arguments.as_bool("resume_on_retry", self.resume_on_retry)
        key = self._reuse_key(store, spec, environment)

        def params() -> Json:
            run_uri = self._choose_run(attempt, store, spec, resumes)
            # A run that resumes under edited code is the result of neither version.
            mixed = attempt.record.memo.setdefault("reuse_key", key) != key
            return asdict(replace(spec, run_uri=run_uri, reuse_key=None if mixed else key))

        stall_timeout = arguments.optional_seconds("stall_timeout", self.stall_timeout)
        return self.job_plan(
            "train",
            environment,
            asdict(spec),
            params,
            stall_timeout=stall_timeout,
            ready=self._finished(store, spec, key),
        )

    def _reuse_key(self, store: Store, spec: TrainSpec, environment: Environment) -> str:
        code = environment.archive and environment.archive.package_name
        return digest(
            [store.relative(asdict(spec)), code, environment.runtime_env, arguments.as_names("imports", self.imports)]
        )

    def _finished(self, store: Store, spec: TrainSpec, key: str) -> Json | None:
        from airflow_provider_rayxla.store.models.runs import FinishedRuns

        if not arguments.as_bool("skip_if_unchanged", self.skip_if_unchanged):
            return None
        if spec.dataset_uri is None:
            raise ConfigurationError(
                "skip_if_unchanged needs a dataset: what a DataModule reads cannot be seen to change."
            )
        if result := FinishedRuns(store).find(key):
            self.log.info("[rayxla] Data, code and arguments are those of %s, so no job is needed.", result["run_uri"])
        return result

    def finish(self, attempt: Attempt, value: Any, job_id: str | None) -> Any:
        metrics = ", ".join(f"{name} {number:.4g}" for name, number in value["metrics"].items() if number is not None)
        self.log.info(
            "[rayxla] Trained. The checkpoint of step %s has %s: %s",
            value["step"],
            metrics or "no metrics",
            value["checkpoint_uri"],
        )
        return super().finish(attempt, value, job_id)

    def _choose_run(self, attempt: Attempt, store: Store, spec: TrainSpec, resumes: bool) -> str:
        """The task instance's run, whose checkpoints the job resumes from, or a new one."""
        from airflow_provider_rayxla.execution.decision import new_name
        from airflow_provider_rayxla.store.models.runs import definition_of, why_start_clean

        memo, definition = attempt.record.memo, definition_of(spec)
        earlier = attempt.earlier
        reason: str | None
        if "run_uri" not in memo or not memo["run_uri"].startswith(store.uri("")):
            reason = "this task has not trained in this DAG run before"
        elif attempt.decision.start_over:
            reason = "the earlier run finished and returned its result"
        elif not resumes:
            reason = "resume_on_retry=False"
        elif earlier and earlier.files and isinstance(earlier.files.error(), DivergedError):
            reason = "the loss diverged"
        else:
            reason = why_start_clean(memo["definition"], definition)
        if reason:
            self.log.info("[rayxla] Training starts clean: %s.", reason)
            memo.clear()
            memo.update(run_uri=store.uri("runs", new_name(attempt.task)), definition=definition)
        else:
            self.log.info("[rayxla] Training continues the run %s.", memo["run_uri"])
        return str(memo["run_uri"])

    def _spec(self, attempt: Attempt, environment: Environment, store: Store) -> TrainSpec:
        from airflow_provider_rayxla.planning.references import resolve_dataset

        dataset = resolve_dataset(store, self.dataset)
        every, timed = self.checkpoint_every, arguments.is_duration(self.checkpoint_every)
        shape = self.shape(arguments.as_choice("strategy", self.strategy, ("ddp", "fsdp")))
        spec = TrainSpec(
            run_uri="",
            shape=shape,
            model=self._model(environment, store),
            seed=arguments.as_int("seed", self.seed, minimum=0),
            dataset_uri=dataset.uri if dataset else None,
            global_batch_size=arguments.optional_int("global_batch_size", self.global_batch_size),
            shuffle=arguments.as_bool("shuffle", self.shuffle),
            trainer_kwargs=self._trainer_kwargs(shape.device),
            monitor=arguments.optional_text("monitor", self.monitor),
            metric_mode=arguments.as_choice("metric_mode", self.metric_mode, ("min", "max")),
            checkpoint_steps=None if timed else arguments.optional_int("checkpoint_every", every),
            checkpoint_seconds=arguments.as_seconds("checkpoint_every", every) if timed else None,
            keep_checkpoints=arguments.as_int("keep_checkpoints", self.keep_checkpoints),
            max_failures=arguments.as_int("max_failures", self.max_failures, minimum=0),
            **self._starting_point(attempt, store, dataset),
        )
        if spec.seed >= 2**32:
            raise ConfigurationError(f"seed is {spec.seed}, but must be below 2**32.")
        _check_feed(spec, dataset)
        return spec

    def _model(self, environment: Environment, store: Store) -> ModelSpec:
        from airflow_provider_rayxla.planning.object_arguments import stage_arguments

        model = self.reference(environment, "model")
        if model is None:
            raise ConfigurationError("model is not set. Name a LightningModule as 'module:Class'.")
        model_kwargs, object_args = stage_arguments(store, environment.base, self.model_kwargs, self.object_args)
        spec = ModelSpec(
            model=model,
            model_kwargs=model_kwargs,
            object_args=object_args,
            collate=self.reference(environment, "collate"),
            collate_kwargs=arguments.as_dict("collate_kwargs", self.collate_kwargs),
            datamodule=self.reference(environment, "datamodule"),
            datamodule_kwargs=arguments.as_dict("datamodule_kwargs", self.datamodule_kwargs),
        )
        for name in ("collate", "datamodule"):
            if getattr(spec, f"{name}_kwargs") and not getattr(spec, name):
                raise ConfigurationError(f"{name}_kwargs is given, but no {name}.")
        return spec

    def _trainer_kwargs(self, device: str) -> Json:
        from airflow_provider_rayxla.devices import get_device

        given = arguments.as_dict("trainer_kwargs", self.trainer_kwargs)
        for key in given.keys() & _CHOSEN_ELSEWHERE.keys():
            raise ConfigurationError(
                f"trainer_kwargs sets {key!r}. Use the operator's {_CHOSEN_ELSEWHERE[key]}= instead."
            )
        if get_device(device).xla and str(given.get("precision") or 32) not in _XLA_PRECISIONS:
            raise ConfigurationError(
                f"precision={given['precision']!r} does not run on XLA. Use 32-true, bf16-mixed or bf16-true."
            )
        return given

    def _starting_point(self, attempt: Attempt, store: Store, dataset: Dataset | None) -> Json:
        from airflow_provider_rayxla.planning.references import resolve_checkpoint

        if not arguments.unset(self.warm_start) and not arguments.unset(self.resume_from):
            raise ConfigurationError(
                "warm_start and resume_from are both given. Take the weights only, or the full state."
            )
        found = {}
        for name in ("warm_start", "resume_from"):
            checkpoint = resolve_checkpoint(attempt, store, name, getattr(self, name), missing_ok=name == "warm_start")
            found[name] = checkpoint.uri if checkpoint else None
            if checkpoint and not checkpoint.metadata and (entry := store.storage.stat(checkpoint.uri)):
                # Unlike ours, a stock checkpoint may be overwritten.
                found["start_etag"] = entry.etag
            # States are named by their content, so the names can be compared across stores.
            theirs = checkpoint and checkpoint.metadata.get("state_uri")
            ours = dataset.state_uri or "no state" if dataset else theirs
            differs = theirs and ours and theirs.rpartition("/")[2] != ours.rpartition("/")[2]
            if differs and not arguments.as_bool("allow_state_change", self.allow_state_change):
                raise ConfigurationError(
                    f"{name} was trained under another fitted state than the dataset's ({theirs}, not {ours}), so the "
                    "same weights would stand for other values. Give the preprocessing task state_from= that "
                    "checkpoint, or pass allow_state_change=True."
                )
        return found


def _check_feed(spec: TrainSpec, dataset: Dataset | None) -> None:
    from airflow_provider_rayxla.store.datasets import batch_checks

    if dataset is None or spec.model.datamodule:
        for name, value in (("global_batch_size", spec.global_batch_size), ("collate", spec.model.collate)):
            if value is not None:
                raise ConfigurationError(
                    f"{name} would have no effect: it applies to a `dataset` that is fed without a `datamodule`."
                )
        return
    if spec.global_batch_size is None:
        raise ConfigurationError("global_batch_size is needed with a dataset. It is the sum over all workers.")
    batch_checks.check_batch_size(spec.global_batch_size, spec.shape)
    batch_checks.check_training_rows(dataset, spec.global_batch_size)
    if spec.model.collate is None:
        batch_checks.check_tensors(dataset)
