"""Planning a training job."""

from dataclasses import replace

from airflow_provider_rayxla.checkpoints import seen_rows
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.runs import FinishedRuns, definition_of, why_start_clean
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.jobs.packaging.import_graph import checksums
from airflow_provider_rayxla.planning.arguments import (
    as_bool,
    as_choice,
    as_dict,
    as_int,
    as_names,
    as_seconds,
    as_text,
    is_duration,
)
from airflow_provider_rayxla.planning.object_arguments import stage_arguments
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.promote import read_metric_mode
from airflow_provider_rayxla.planning.references import resolve_checkpoint, resolve_dataset
from airflow_provider_rayxla.planning.resources import worker_shape
from airflow_provider_rayxla.planning.runtime_env import in_environment, without_secrets
from airflow_provider_rayxla.planning.script import script_model
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.dataset import Preparation
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DivergedError
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.train import TrainResult, TrainSpec
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets import batch_checks
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models import directions

_CHOSEN_ELSEWHERE = {
    "accelerator": "device",
    "devices": "devices_per_worker",
    "num_nodes": "num_workers",
    "strategy": "strategy",
}
_XLA_PRECISIONS = ("32-true", "32", "bf16-mixed", "bf16", "bf16-true")


def plan(inputs: Inputs) -> Plan:
    store, environment, spec = inputs.store, inputs.environment, _spec(inputs)
    identity, code = keys.of_training(spec), environment.archive and environment.archive.package_name
    imports = inputs.given.read("imports", as_names)
    key = digest([store.relative(identity), code, environment.without_secrets, imports])
    reason = _why_new_run(inputs, spec)
    _note_what_goes_in(inputs, spec)
    if result := _finished(inputs, spec, key):
        return Plan(identity, environment, ready=result)
    if reason:
        memo = {"run_uri": store.uri("runs", inputs.task.new_name()), "definition": definition_of(spec)}
        note = f"Training begins a new run from {_origin(spec)}: {reason}."
    else:
        memo = dict(inputs.record.memo)
        note = f"Training continues the run {memo['run_uri']}, from its latest checkpoint or else {_origin(spec)}."
    # A run that resumes under edited code is the result of neither version.
    mixed = memo.setdefault("reuse_key", key) != key
    rows_uri, rows = _training_rows(inputs, spec)
    spec = replace(spec, run_uri=str(memo["run_uri"]), reuse_key=None if mixed else key, training_rows_uri=rows_uri)
    spec = replace(spec, variables=in_environment(Preparation(), environment).variables)
    return Plan(identity, environment, spec, uploads={rows_uri: rows}, notes=[note], memo=memo)


def _training_rows(inputs: Inputs, spec: TrainSpec) -> tuple[str, bytes]:
    storage, origin = inputs.store.storage, spec.warm_start or spec.resume_from
    start = Checkpoint.open(storage, origin).record if origin else None
    return seen_rows.describe_training(inputs.store, seen_rows.find_manifest(storage, spec.dataset_uri), start)


def _origin(spec: TrainSpec) -> str:
    if spec.resume_from:
        return f"the full state of {spec.resume_from}"
    return f"the weights of {spec.warm_start}" if spec.warm_start else "the model's initial weights"


def _note_what_goes_in(inputs: Inputs, spec: TrainSpec) -> None:
    inputs.seen.code = checksums(inputs.environment.files)
    for name, given in spec.model.object_args.items():
        inputs.seen.reads.append(given["uri"])
        inputs.seen.contents[f"object_args.{name}"] = f"{given['uri']} ({given['version'][:12]})"


def _finished(inputs: Inputs, spec: TrainSpec, key: str) -> TrainResult | None:
    """With `skip_if_unchanged`, return the result of an earlier run that had the same data, code and arguments."""
    if not inputs.given.read("skip_if_unchanged", as_bool):
        return None
    if spec.dataset_uri is None:
        raise ConfigurationError("skip_if_unchanged needs a dataset: what a DataModule reads cannot be seen to change.")
    result = FinishedRuns(inputs.store).find(key)
    if result is None:
        return None
    if not _used_right_direction(spec, Checkpoint.open(inputs.store.storage, result.checkpoint_uri).own_record()):
        inputs.log.info("[rayxla] %s is not reused: it may have picked its best checkpoint wrongly.", result.run_uri)
        return None
    inputs.log.info("[rayxla] Data, code and arguments are those of %s, so no job is needed.", result.run_uri)
    return result


def _used_right_direction(spec: TrainSpec, record: CheckpointMetadata) -> bool:
    """Whether a finished run chose its best checkpoint in the direction that this task would.

    The run's key cannot tell, because it is the same for "min" and for no `metric_mode`, which earlier releases treated
    as "min".
    """
    if record.monitor is None:
        return True
    if spec.monitor and spec.metric_mode:
        return spec.metric_mode == record.metric_mode
    modes = set(directions.with_name(record.monitor, directions.recorded(record, record.monitor)).values())
    # If the task names no monitor, it is that of a ModelCheckpoint, whose mode is trusted unless something contradicts
    # it.
    return modes == {record.metric_mode} or not (modes or spec.monitor)


def _why_new_run(inputs: Inputs, spec: TrainSpec) -> str | None:
    """Say why a new run begins, or return None if the job resumes this task instance's run from its checkpoints."""
    memo, resumes = inputs.record.memo, inputs.given.read("resume_on_retry", as_bool)
    if not memo.get("run_uri", "").startswith(inputs.store.uri("")):
        return "this task has not trained in this DAG run before"
    if inputs.record.returned:
        return "the earlier run finished and returned its result"
    if not resumes:
        return "resume_on_retry=False"
    if isinstance(inputs.earlier_error, DivergedError):
        return "the loss diverged"
    return why_start_clean(memo["definition"], definition_of(spec))


def _spec(inputs: Inputs) -> TrainSpec:
    given = inputs.given
    dataset, timed = resolve_dataset(inputs), is_duration(given["checkpoint_every"])
    spec = TrainSpec(
        run_uri="",
        shape=worker_shape(given, given.read("strategy", as_choice, ("ddp", "fsdp"))),
        model=replace(_model(inputs), predictor=inputs.reference("predictor")),
        seed=given.read("seed", as_int, minimum=0),
        dataset_uri=dataset.uri if dataset else None,
        global_batch_size=given.optional("global_batch_size", as_int),
        shuffle=given.read("shuffle", as_bool),
        trainer_kwargs=given.read("trainer_kwargs", as_dict),
        monitor=given.optional("monitor", as_text),
        metric_mode=read_metric_mode(given["metric_mode"], given.optional("monitor", as_text)),
        checkpoint_steps=None if timed else given.optional("checkpoint_every", as_int),
        checkpoint_seconds=given.read("checkpoint_every", as_seconds) if timed else None,
        keep_checkpoints=given.read("keep_checkpoints", as_int),
        checkpoint_format=given.read("checkpoint_format", as_choice, ("file", "sharded")),
        max_failures=given.read("max_failures", as_int, minimum=0),
        sample_weight=given.optional("sample_weight", as_text),
        val_batch_size=given.optional("val_batch_size", as_int),
        collate_workers=given.optional("collate_workers", as_int),
        is_tracked=given.has("mlflow_conn_id"),
    )
    if spec.collate_workers and spec.model.collate:
        resources = {"CPU": spec.collate_workers, **spec.shape.resources_per_worker}
        spec = replace(spec, shape=replace(spec.shape, resources_per_worker=resources))
    if spec.seed >= 2**32:
        raise ConfigurationError(f"seed is {spec.seed}, but must be below 2**32.")
    _check_trainer_kwargs(spec)
    spec = _with_starting_point(inputs, spec, dataset)
    _check_feed(spec, dataset)
    if dataset is None:
        return spec
    recipe = dataset.record.recipe
    return replace(spec, recipe=replace(recipe, preparation=without_secrets(recipe.preparation, inputs.environment)))


def _model(inputs: Inputs) -> ModelSpec:
    if inputs.given.has("script"):
        return script_model(inputs)
    given, model = inputs.given, inputs.reference("model")
    if model is None:
        raise ConfigurationError(
            "model is not set. Name a LightningModule as 'module:Class', or give script=['train.py', ...]."
        )
    model_kwargs, object_args = stage_arguments(inputs)
    for name in ("collate", "datamodule"):
        if given.read(f"{name}_kwargs", as_dict) and not given.has(name):
            raise ConfigurationError(f"{name}_kwargs is given, but no {name}.")
    return ModelSpec(
        model=model,
        model_kwargs=model_kwargs,
        object_args=object_args,
        collate=inputs.reference("collate"),
        collate_kwargs=given.read("collate_kwargs", as_dict),
        datamodule=inputs.reference("datamodule"),
        datamodule_kwargs=given.read("datamodule_kwargs", as_dict),
    )


def _check_trainer_kwargs(spec: TrainSpec) -> None:
    for key in spec.trainer_kwargs.keys() & _CHOSEN_ELSEWHERE.keys():
        raise ConfigurationError(f"trainer_kwargs sets {key!r}. Use the operator's {_CHOSEN_ELSEWHERE[key]}= instead.")
    precision = spec.trainer_kwargs.get("precision")
    if get_device(spec.shape.device).xla and str(precision or 32) not in _XLA_PRECISIONS:
        raise ConfigurationError(f"precision={precision!r} does not run on XLA. Use 32-true, bf16-mixed or bf16-true.")


def _with_starting_point(inputs: Inputs, spec: TrainSpec, dataset: Dataset | None) -> TrainSpec:
    given, warm = inputs.given, inputs.given.has("warm_start")
    if warm and given.has("resume_from"):
        raise ConfigurationError("warm_start and resume_from are both given. Take the weights only, or the full state.")
    name = "warm_start" if warm else "resume_from"
    checkpoint = resolve_checkpoint(inputs, name, given[name], missing_ok=warm) if given.has(name) else None
    if checkpoint is None:
        return spec
    spec = replace(spec, warm_start=checkpoint.uri) if warm else replace(spec, resume_from=checkpoint.uri)
    if checkpoint.record is None:
        # A plain Lightning checkpoint, unlike ours, may be overwritten. Its ETag records which version was used.
        entry = inputs.store.storage.stat(checkpoint.uri)
        return replace(spec, start_etag=entry.etag if entry else None)
    if dataset is None or (theirs := checkpoint.record.state_uri) is None:
        return spec
    ours, allowed = dataset.state_uri or "no state", given.read("allow_state_change", as_bool)
    # States are named by their content, so the names can be compared across stores.
    if theirs.rpartition("/")[2] == ours.rpartition("/")[2]:
        return spec
    if warm and dataset.record.extended:
        return replace(spec, grows=True, allow_state_change=allowed)
    if not allowed:
        or_extend = " or extend_from=" if warm else ""
        raise ConfigurationError(
            f"{name} was trained under another fitted state than the dataset's ({theirs}, not {ours}), so the "
            "same weights would stand for other values. Give the preprocessing task state_from= that "
            f"checkpoint{or_extend}, or pass allow_state_change=True."
        )
    return spec


def _check_feed(spec: TrainSpec, dataset: Dataset | None) -> None:
    if dataset is None or spec.model.reads_dataset:
        names = ("global_batch_size", "val_batch_size", "sample_weight", "collate_workers")
        of_feed = {name: getattr(spec, name) for name in names}
        for name, value in {**of_feed, "collate": spec.model.collate}.items():
            if value is not None:
                raise ConfigurationError(
                    f"{name} would have no effect: it applies to a `dataset` that is fed without a `datamodule`."
                )
        return
    if spec.global_batch_size is None:
        raise ConfigurationError("global_batch_size is needed with a dataset. It is the sum over all workers.")
    batch_checks.check_batch_size(spec.global_batch_size, spec.shape)
    batch_checks.check_training_rows(dataset, spec.global_batch_size)
    if spec.sample_weight:
        if not spec.shuffle:
            raise ConfigurationError("sample_weight draws rows at random, which contradicts shuffle=False.")
        batch_checks.check_weights(dataset.columns, spec.sample_weight)
    if spec.model.collate is None:
        batch_checks.check_tensors(dataset.columns)
