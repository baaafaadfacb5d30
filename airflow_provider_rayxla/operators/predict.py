"""Batch prediction with a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_provider_rayxla.operators.base import Plan
from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.task_try import Attempt
    from airflow_provider_rayxla.jobs.packaging.environment import Environment


class RayXLAPredictOperator(BaseDeviceOperator):
    """Runs a checkpoint's `predict_step` over raw `source` or a `dataset`, and writes Parquet to a new folder.

    The model's code and transform come from the checkpoint. Returns `predictions_uri`, `rows`, `checkpoint_uri` and
    `job_id`.
    """

    template_fields: Sequence[str] = (
        *("checkpoint", "source", "dataset", "keep_columns", "global_batch_size", "output_prefix"),
        *BaseDeviceOperator.template_fields,
    )
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(
        ("checkpoint", "source", "dataset", "runtime_env", "resources_per_worker", "scaling_kwargs"), "json"
    )

    def __init__(
        self,
        *,
        checkpoint: Any,
        source: Any = None,
        dataset: Any = None,
        keep_columns: str | Sequence[str] | None = None,
        global_batch_size: int | str | None = None,
        output_prefix: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.checkpoint = checkpoint
        self.source = source
        self.dataset = dataset
        self.keep_columns = keep_columns
        self.global_batch_size = global_batch_size
        self.output_prefix = output_prefix

    def plan(self, attempt: Attempt, environment: Environment) -> Plan:
        from airflow_provider_rayxla.execution.decision import new_name
        from airflow_provider_rayxla.planning.references import required_checkpoint, resolve_dataset
        from airflow_provider_rayxla.planning.sources import Sources
        from airflow_provider_rayxla.planning.trained_model import TrainedModel
        from airflow_provider_rayxla.store.backends.storage import check_uri
        from airflow_provider_rayxla.store.datasets.recipes import Recipe, Splitting

        if arguments.unset(self.source) == arguments.unset(self.dataset):
            raise ConfigurationError("Give either source (raw files) or dataset (a preprocessing task's result).")
        store, shape = self.open_store(), self.shape()
        checkpoint = required_checkpoint(attempt, store, self.checkpoint, missing_ok=False)
        assert checkpoint is not None
        model, keep = (
            TrainedModel(store, checkpoint, environment),
            arguments.as_names("keep_columns", self.keep_columns),
        )
        sources = Sources(store, environment.base)
        files = [] if arguments.unset(self.source) else sources.files(self.source)
        if dataset := resolve_dataset(store, self.dataset):
            # A transform may have changed a kept column's values, so only an untransformed one is taken as it is.
            recipes = (model.metadata["recipe"], dataset.manifest["recipe"])
            raw = not any(recipe and recipe["preparation"]["transform"] for recipe in recipes)
            rows = model.rows_of(dataset, dataset.splits, () if raw and set(keep) <= set(dataset.columns) else keep)
        else:
            reading = replace(model.recipe or Recipe(), splitting=Splitting())
            rows = model.prepare(reading, {"predict": files}, keep, listed_now=True)
        prefix = check_uri(
            arguments.optional_text("output_prefix", self.output_prefix) or store.uri("predictions"), "output_prefix"
        )
        params = {
            "checkpoint_uri": checkpoint.uri,
            "model": asdict(model.spec),
            "shape": asdict(shape),
            "keep_columns": keep,
            "global_batch_size": model.batch_size(self.global_batch_size, shape),
        }
        identity = {**params, "rows": dataset.uri if dataset else [file.id for file in files], "prefix": prefix}

        def with_output() -> Json:
            sources.upload(files)
            # A retry of the same work writes to the same folder, so that it cannot leave two.
            memo = attempt.record.memo
            if attempt.decision.start_over or memo.get("identity") != digest(identity):
                memo.update(identity=digest(identity), output=f"{prefix.rstrip('/')}/{new_name(attempt.task)}")
            return {**params, **rows.to_json(), "output": memo["output"]}

        stall_timeout = arguments.optional_seconds("stall_timeout", self.stall_timeout)
        return self.job_plan(
            "predict",
            model.environment,
            identity,
            with_output,
            stall_timeout=stall_timeout,
            more_imports=model.metadata["imports"],
        )

    def finish(self, attempt: Attempt, value: Any, job_id: str | None) -> Any:
        self.log.info("[rayxla] Wrote %s predictions to %s", f"{value['rows']:,}", value["predictions_uri"])
        return super().finish(attempt, value, job_id)
