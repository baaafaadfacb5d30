"""Evaluating a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_provider_rayxla.operators.base import Plan
from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator, Code
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.train import ModelSpec

if TYPE_CHECKING:
    from airflow_provider_rayxla.execution.task_try import Attempt
    from airflow_provider_rayxla.jobs.packaging.environment import Environment
    from airflow_provider_rayxla.planning.trained_model import Rows, TrainedModel
    from airflow_provider_rayxla.store.datasets.dataset import Dataset


class RayXLAEvaluateOperator(BaseDeviceOperator):
    """Runs a checkpoint's `test_step`, else its `validation_step`, over every row of a split exactly once.

    The model's code comes from the checkpoint. Returns `metrics`, `rows`, `checkpoint_uri`, `dataset_uri`, `split`
    and `job_id`.
    """

    template_fields: Sequence[str] = (
        *("checkpoint", "missing_ok", "dataset", "split", "global_batch_size", "datamodule", "datamodule_kwargs"),
        *BaseDeviceOperator.template_fields,
    )
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(
        ("checkpoint", "dataset", "datamodule_kwargs", "runtime_env", "resources_per_worker", "scaling_kwargs"), "json"
    )

    def __init__(
        self,
        *,
        checkpoint: Any,
        missing_ok: bool | str = False,
        dataset: Any = None,
        split: str = "test",
        global_batch_size: int | str | None = None,
        datamodule: Code | None = None,
        datamodule_kwargs: Json | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.checkpoint = checkpoint
        self.missing_ok = missing_ok
        self.dataset = dataset
        self.split = split
        self.global_batch_size = global_batch_size
        self.datamodule = datamodule
        self.datamodule_kwargs = datamodule_kwargs

    def plan(self, attempt: Attempt, environment: Environment) -> Plan:
        from airflow_provider_rayxla.planning.references import required_checkpoint, resolve_dataset
        from airflow_provider_rayxla.planning.trained_model import TrainedModel

        store, split = self.open_store(), arguments.as_text("split", self.split)
        missing_ok = arguments.as_bool("missing_ok", self.missing_ok)
        checkpoint = required_checkpoint(attempt, store, self.checkpoint, missing_ok=missing_ok)
        dataset = resolve_dataset(store, self.dataset)
        asked = {
            "checkpoint_uri": checkpoint and checkpoint.uri,
            "dataset_uri": dataset and dataset.uri,
            "split": split,
        }
        if checkpoint is None:
            return self.job_plan("evaluate", environment, asked, dict, ready={**asked, "metrics": None, "rows": 0})
        model = TrainedModel(store, checkpoint, environment)
        spec, shape = self._model(model, environment), self._shape(model)
        own_code = environment.archive if not arguments.unset(self.datamodule) else None
        rows = self._rows(model, spec, dataset, split)
        if dataset is None and spec.datamodule:
            # Without a dataset, this is all that promotion can tell the data by.
            asked["datamodule"] = f"{spec.datamodule} with arguments {digest(spec.datamodule_kwargs)[:12]}"
        params = {
            "asked": asked,
            "model": asdict(spec),
            "shape": asdict(shape),
            "global_batch_size": model.batch_size(self.global_batch_size, shape),
        }

        def with_uploads() -> Json:
            code_uri = store.put_bytes("code", own_code.data, ".zip") if own_code else None
            return {**params, **rows.to_json(), "datamodule_code_uri": code_uri}

        stall_timeout = arguments.optional_seconds("stall_timeout", self.stall_timeout)
        return self.job_plan(
            "evaluate",
            model.environment,
            params,
            with_uploads,
            stall_timeout=stall_timeout,
            more_imports=model.metadata["imports"],
        )

    def finish(self, attempt: Attempt, value: Any, job_id: str | None) -> Any:
        if value["metrics"] is not None:
            self.log.info("[rayxla] Over %s rows of %r: %s", f"{value['rows']:,}", value["split"], value["metrics"])
        return super().finish(attempt, value, job_id)

    def _model(self, model: TrainedModel, environment: Environment) -> ModelSpec:
        datamodule, kwargs = (
            self.reference(environment, "datamodule"),
            arguments.as_dict("datamodule_kwargs", self.datamodule_kwargs),
        )
        if datamodule:
            return replace(model.spec, datamodule=datamodule, datamodule_kwargs=kwargs)
        if kwargs and not model.spec.datamodule:
            raise ConfigurationError(
                "datamodule_kwargs is given, but neither this task nor the model has a datamodule."
            )
        return replace(model.spec, datamodule_kwargs={**model.spec.datamodule_kwargs, **kwargs})

    def _shape(self, model: TrainedModel) -> Shape:
        """A model that needed FSDP to train is sharded here too, where these workers can do that."""
        from airflow_provider_rayxla.devices import get_device

        shape = self.shape()
        sharded = model.metadata["workers"]["strategy"] == "fsdp" and get_device(shape.device).xla
        return self.shape("fsdp") if sharded and (shape.devices_per_worker or 1) > 1 else shape

    def _rows(self, model: TrainedModel, spec: ModelSpec, dataset: Dataset | None, split: str) -> Rows:
        from airflow_provider_rayxla.planning.trained_model import Rows
        from airflow_provider_rayxla.store.datasets.batch_checks import check_tensors

        if (spec.datamodule or dataset is None) and split not in ("test", "val"):
            raise ConfigurationError(f"split is {split!r}, but a DataModule has loaders for 'test' and 'val' only.")
        if dataset is None:
            if model.recipe and arguments.unset(self.datamodule):
                raise ConfigurationError("dataset is needed: the model was trained on one, and has no data of its own.")
            return Rows()
        if not dataset.rows(split):
            raise DataError(f"The split {split!r} of {dataset.uri} has no rows to evaluate.")
        if warning := model.leak_warning(dataset, split):
            self.log.warning("[rayxla] %s, so rows of %r may have been trained on.", warning, split)
        rows = model.rows_of(dataset, dataset.splits if spec.datamodule else [split])
        if rows.dataset is not dataset:
            self.log.info("[rayxla] The dataset was made with another transform or state. The model's own are used.")
        if rows.dataset and not (spec.datamodule or spec.collate):
            check_tensors(rows.dataset)
        return rows
