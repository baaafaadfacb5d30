"""Planning an evaluation."""

from dataclasses import replace
from pathlib import Path

from airflow_provider_rayxla.checkpoints.seen_rows import why_seen
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.planning.arguments import Arguments, as_bool, as_dict, as_text
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.references import resolve_checkpoint, resolve_dataset
from airflow_provider_rayxla.planning.resources import worker_shape
from airflow_provider_rayxla.planning.trained_model import DatasetOrRequest, TrainedModel
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.periods import read_instant
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets.batch_checks import check_tensors
from airflow_provider_rayxla.store.datasets.dataset import Dataset

# The default does not depend on the model. A metric that is averaged over batches depends on their size, and two
# models' scores must be comparable.
DEFAULT_BATCH_SIZE = 256


def plan(inputs: Inputs) -> Plan:
    given, split = inputs.given, inputs.given.read("split", as_text)
    missing_ok = given.read("missing_ok", as_bool)
    as_of = given.optional("as_of", read_instant)
    checkpoint = resolve_checkpoint(inputs, "checkpoint", given["checkpoint"], missing_ok=missing_ok, as_of=as_of)
    dataset = resolve_dataset(inputs)
    asked = EvaluateResult(checkpoint.uri if checkpoint else None, dataset.uri if dataset else None, split)
    named = {"checkpoint_uri": asked.checkpoint_uri, "dataset_uri": asked.dataset_uri, "split": split}
    if checkpoint is None:
        return Plan(named, inputs.environment, ready=asked)
    trained = TrainedModel(inputs, checkpoint)
    model, shape = _model(inputs, trained.model), _shape(given, trained.record.workers)
    if trained.predictor:
        shape = trained.shape_for_predictor(worker_shape(given), alone=True)
        if dataset is None or model.datamodule:
            raise ConfigurationError(f"The predictor {model.predictor} scores rows. Give a dataset, and no datamodule.")
    rows, resizes = _rows(inputs, trained, model, dataset, split), given.has("global_batch_size")
    size = trained.batch_size(shape) if resizes else DEFAULT_BATCH_SIZE
    if dataset is None and model.datamodule:
        named["datamodule"] = f"{model.datamodule} with arguments {digest(model.datamodule_kwargs)[:12]}"
        asked = replace(asked, datamodule=named["datamodule"])
    if dataset and (cause := why_seen(inputs.store.storage, trained.record, dataset.uri, dataset.record, split)):
        asked = replace(asked, warning=cause)
        inputs.log.warning("[rayxla] %s A promotion refuses this score.", cause)
    notes = []
    if not (resizes or trained.predictor) and (trained.record.global_batch_size or size) < size:
        notes.append(
            f"The model was trained on batches of {trained.record.global_batch_size} rows, and gets {size} here. If "
            "a worker runs out of memory, give the candidate's and the champion's evaluation one global_batch_size."
        )
    uploads: dict[str, bytes | Path] = {}
    code_uri = None
    if given.has("datamodule") and (code := inputs.environment.archive):
        code_uri = inputs.store.content_uri("code", code.data, ".zip")
        uploads[code_uri] = code.data
    spec = EvaluateSpec(checkpoint.uri, model, shape, size, rows.uri, rows.request, asked, code_uri, resizes)
    # If the task gives no batch size, the identity holds training's and not the default. Jobs that an earlier release
    # submitted have that identity, and a retry must still find them.
    identity = {"asked": named, **keys.of_model(model, shape, trained.batch_size(shape)), **trained.identity}
    return Plan(
        identity,
        trained.environment,
        trained.for_job(spec),
        imports=trained.record.imports,
        uploads=uploads,
        notes=notes,
    )


def _model(inputs: Inputs, model: ModelSpec) -> ModelSpec:
    datamodule, kwargs = inputs.reference("datamodule"), inputs.given.read("datamodule_kwargs", as_dict)
    if datamodule:
        return replace(model, datamodule=datamodule, datamodule_kwargs=kwargs)
    if kwargs and not model.datamodule:
        raise ConfigurationError("datamodule_kwargs is given, but neither this task nor the model has a datamodule.")
    return replace(model, datamodule_kwargs={**model.datamodule_kwargs, **kwargs})


def _shape(given: Arguments, trained_on: Shape) -> Shape:
    """Return the workers to use. A model that was trained with FSDP is sharded here too, if these workers allow it."""
    shape = worker_shape(given)
    sharded = trained_on.strategy == "fsdp" and get_device(shape.device).xla
    return worker_shape(given, "fsdp") if sharded and (shape.devices_per_worker or 1) > 1 else shape


def _rows(
    inputs: Inputs, trained: TrainedModel, model: ModelSpec, dataset: Dataset | None, split: str
) -> DatasetOrRequest:
    if (model.reads_dataset or dataset is None) and split not in ("test", "val"):
        raise ConfigurationError(f"split is {split!r}, but a DataModule has loaders for 'test' and 'val' only.")
    if dataset is None:
        if trained.record.recipe and not inputs.given.has("datamodule"):
            raise ConfigurationError("dataset is needed: the model was trained on one, and has no data of its own.")
        return DatasetOrRequest()
    if not dataset.rows(split):
        raise DataError(f"The split {split!r} of {dataset.uri} has no rows to evaluate.")
    rows = trained.rows_of(dataset, dataset.splits if model.reads_dataset else [split])
    if rows.dataset is not dataset:
        inputs.log.info("[rayxla] The dataset was not prepared as the model's was. Its own way is used.")
    if rows.dataset and not (model.reads_dataset or model.collate or model.predictor):
        check_tensors(rows.dataset.columns)
    return rows
