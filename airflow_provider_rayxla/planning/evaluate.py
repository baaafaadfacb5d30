"""Planning an evaluation."""

from dataclasses import replace
from pathlib import Path

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.seen_rows import why_seen
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.planning.arguments import Arguments, as_bool, as_dict, as_names, as_text, as_uri
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.references import resolve_checkpoint, resolve_dataset
from airflow_provider_rayxla.planning.resources import worker_shape
from airflow_provider_rayxla.planning.trained_model import DatasetOrRequest, TrainedModel
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, did_you_mean
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec, ScoredModel
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.periods import read_instant
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets.batch_checks import check_tensors
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models.aliases import Alias

# The default does not depend on the model. A metric that is averaged over batches depends on their size, and two
# models' scores must be comparable.
DEFAULT_BATCH_SIZE = 256


def plan(inputs: Inputs) -> Plan:
    given, split = inputs.given, inputs.given.read("split", as_text)
    checkpoint, baseline = _checkpoints(inputs)
    dataset = resolve_dataset(inputs)
    asked = EvaluateResult(checkpoint.uri if checkpoint else None, dataset.uri if dataset else None, split)
    if checkpoint is None:
        return Plan(
            {"checkpoint_uri": None, "dataset_uri": asked.dataset_uri, "split": split}, inputs.environment, ready=asked
        )
    trained = TrainedModel(inputs, checkpoint)
    other = baseline and _beside(inputs, trained, baseline)
    models = [trained, other] if other else [trained]
    workers = worker_shape(given)
    if all(one.predictor for one in models):
        workers = trained.shape_for_predictor(workers, alone=True)
    uploads: dict[str, bytes | Path] = {}
    for one in models if dataset else []:
        one.list_joins(dataset)
        uploads |= one.uploads
    code_uri = None
    if given.has("datamodule") and (code := inputs.environment.archive):
        code_uri = inputs.store.content_uri("code", code.data, ".zip")
        uploads[code_uri] = code.data
    first, *second = (_scored(inputs, one, dataset, workers, code_uri) for one in models)
    identity, spec = _identity(trained, first), EvaluateSpec(**vars(first))
    if other:
        # Even the same code is imported anew, since its modules may hold the first model's arguments or results.
        spec = replace(spec, baseline=replace(second[0], is_baseline=True, other_code_uri=other.code_uri))
        identity["baseline"] = _identity(other, second[0])
    notes = [note for one in models for note in _notes(one, first)]
    return Plan(identity, trained.environment, spec, imports=trained.record.imports, uploads=uploads, notes=notes)


def _checkpoints(inputs: Inputs) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The model and the baseline. `as_of` applies to whichever of them is an alias."""
    given = inputs.given
    names = ["checkpoint", "baseline"] if given.has("baseline") else ["checkpoint"]
    aliases = [name for name in names if Alias.parse(inputs.store, as_uri(name, given[name], "checkpoint_uri"))]
    times = dict.fromkeys(aliases or ["checkpoint"], given.optional("as_of", read_instant))
    missing_ok = {"checkpoint": given.read("missing_ok", as_bool), "baseline": True}
    found = {
        name: resolve_checkpoint(inputs, name, given[name], missing_ok=missing_ok[name], as_of=times.get(name))
        for name in names
    }
    return found["checkpoint"], found.get("baseline")


def _beside(inputs: Inputs, trained: TrainedModel, checkpoint: Checkpoint) -> TrainedModel:
    """The baseline. A job has one set of packages, so where it had others it must be able to prove itself."""
    other = TrainedModel(inputs, checkpoint)
    ours, theirs = (one.environment.for_store for one in (trained, other))
    differing = [key for key in sorted({*ours, *theirs} - {"config"}) if ours.get(key) != theirs.get(key)]
    if differing and not (other.record.has_proof or other.predictor or other.may_have_changed):
        raise ConfigurationError(
            f"The baseline was trained with another runtime_env[{differing[0]!r}], and has no proof to show that it "
            "answers alike with the candidate's. Evaluate it in a task of its own, and give that to the promotion."
        )
    other.environment = trained.environment
    return other


def _scored(
    inputs: Inputs, trained: TrainedModel, dataset: Dataset | None, workers: Shape, code_uri: str | None
) -> ScoredModel:
    given, split, model = inputs.given, inputs.given.read("split", as_text), _model(inputs, trained.model)
    slice_by, resample_by = (sorted(set(given.read(name, as_names))) for name in ("slice_by", "resample_by"))
    if trained.predictor and (dataset is None or model.datamodule):
        raise ConfigurationError(f"The predictor {model.predictor} scores rows. Give a dataset, and no datamodule.")
    if (slice_by or resample_by) and (dataset is None or model.reads_dataset):
        raise ConfigurationError(
            "slice_by and resample_by need the rows of a dataset, but this model gets its batches from loaders of its "
            "own. Evaluate it on a dataset with no DataModule, or train it with a predictor class."
        )
    rows, resizes = _rows(inputs, trained, model, dataset, [*slice_by, *resample_by]), given.has("global_batch_size")
    asked = EvaluateResult(trained.uri, dataset.uri if dataset else None, split)
    if dataset is None and model.datamodule:
        asked = replace(asked, datamodule=f"{model.datamodule} with arguments {digest(model.datamodule_kwargs)[:12]}")
    if dataset and (cause := why_seen(inputs.store.storage, trained.record, dataset.uri, dataset.record, split)):
        asked = replace(asked, warning=cause)
        inputs.log.warning("[rayxla] %s A promotion refuses this score.", cause)
    shape = workers if trained.predictor else _shape(given, trained.record.workers)
    size = trained.batch_size(shape) if resizes else DEFAULT_BATCH_SIZE
    spec = ScoredModel(trained.uri, model, shape, size, rows.uri, rows.request, asked, code_uri, resizes)
    return trained.for_job(
        replace(spec, intervals=given.read("intervals", as_bool), slice_by=slice_by, resample_by=resample_by)
    )


def _identity(trained: TrainedModel, spec: ScoredModel) -> Json:
    asked = spec.asked
    named = {"checkpoint_uri": asked.checkpoint_uri, "dataset_uri": asked.dataset_uri, "split": asked.split}
    named |= {"datamodule": asked.datamodule} if asked.datamodule else {}
    more = {"slice_by": spec.slice_by, "resample_by": spec.resample_by, "no_intervals": not spec.intervals}
    # If the task gives no batch size, the identity holds training's and not the default. Jobs that an earlier release
    # submitted have that identity, and a retry must still find them.
    of_model = keys.of_model(spec.model, spec.shape, trained.batch_size(spec.shape))
    return {"asked": named, **of_model, **trained.identity, **{name: value for name, value in more.items() if value}}


def _notes(trained: TrainedModel, spec: ScoredModel) -> list[str]:
    own, size = trained.record.global_batch_size, spec.global_batch_size
    if spec.resizes or trained.predictor or (own or size) >= size:
        return []
    return [
        f"The model was trained on batches of {own} rows, and gets {size} here. If a worker runs out of memory, give "
        "the candidate's and the champion's evaluation one global_batch_size."
    ]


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
    inputs: Inputs, trained: TrainedModel, model: ModelSpec, dataset: Dataset | None, columns: list[str]
) -> DatasetOrRequest:
    """The rows as the model needs them, with the `columns` by which they are sliced and resampled."""
    split = inputs.given.read("split", as_text)
    if (model.reads_dataset or dataset is None) and split not in ("test", "val"):
        raise ConfigurationError(f"split is {split!r}, but a DataModule has loaders for 'test' and 'val' only.")
    if dataset is None:
        if trained.record.recipe and not inputs.given.has("datamodule"):
            raise ConfigurationError("dataset is needed: the model was trained on one, and has no data of its own.")
        return DatasetOrRequest()
    if not dataset.rows(split):
        raise DataError(f"The split {split!r} of {dataset.uri} has no rows to evaluate.")
    carried = _carried(trained, dataset, columns)
    rows = trained.rows_of(dataset, dataset.splits if model.reads_dataset else [split], carried)
    if rows.dataset is not dataset and not carried:
        inputs.log.info("[rayxla] The dataset was not prepared as the model's was. Its own way is used.")
    if rows.dataset and not (model.reads_dataset or model.collate or model.predictor):
        check_tensors(rows.dataset.columns, of_script=bool(model.script))
    return rows


def _carried(trained: TrainedModel, dataset: Dataset, columns: list[str]) -> list[str]:
    """The raw columns to put beside the prepared rows. A name stands for the raw column, if there is one."""
    raw = {column.name for column in dataset.record.raw or ()}
    # A dataset of format 1 does not list its raw columns.
    for name in sorted(set(columns) - raw - set(dataset.columns)) if raw else ():
        raise ConfigurationError(
            f"slice_by or resample_by names {name!r}, which is neither a raw nor a prepared column of the dataset."
            f"{did_you_mean(name, {*raw, *dataset.columns})}"
        )
    if trained.uses_raw_columns(dataset, columns):
        return []
    return sorted({name for name in columns if name in raw or name not in dataset.columns})
