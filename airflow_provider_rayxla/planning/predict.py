"""Planning a batch prediction."""

from dataclasses import replace

from airflow_provider_rayxla.planning.arguments import Arguments, as_bool, as_names, as_text, literal
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.references import resolve_checkpoint, resolve_dataset, resolved_version
from airflow_provider_rayxla.planning.resources import worker_shape
from airflow_provider_rayxla.planning.sources import Sources
from airflow_provider_rayxla.planning.trained_model import TrainedModel
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.dataset import Recipe, SourceFile, Splitting, check_history
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.periods import read_instant
from airflow_provider_rayxla.protocol.predict import PredictSpec
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.backends.storage import check_uri
from airflow_provider_rayxla.store.datasets.dataset import Dataset


def _fixed_place(given: Arguments) -> str | None:
    if not given.has("output_uri"):
        return None
    if given.has("output_prefix"):
        raise ConfigurationError("output_uri and output_prefix are both given. Keep one.")
    if not given.read("single_file", as_bool):
        raise ConfigurationError(
            "output_uri needs single_file=True, since only one file can be replaced at once. For parts, give an "
            "output_prefix, and read the task's predictions_uri."
        )
    return check_uri(given.read("output_uri", as_text), "output_uri").rstrip("/")


def _history(given: Arguments, sources: Sources, trained: Recipe, dataset: Dataset | None) -> list[SourceFile]:
    grouping = trained.preparation.grouping
    # The rows of a dataset that was prepared in the same groups are each other's history.
    if given.has("history") or not (dataset and dataset.record.recipe.preparation.grouping == grouping):
        check_history(grouping, is_given=given.has("history"))
    history = literal(given["history"]) if given.has("history") else []
    return [] if isinstance(history, list | tuple) and not history else sources.files(history)


def plan(inputs: Inputs) -> Plan:
    given, store = inputs.given, inputs.store
    if given.has("source") == given.has("dataset"):
        raise ConfigurationError("Give either source (raw files) or dataset (a preprocessing task's result).")
    shape, keep = worker_shape(given, independent=True), given.read("keep_columns", as_names)
    features = sorted(set(given.read("feature_columns", as_names)))
    single_file = given.read("single_file", as_bool)
    as_of, fixed = given.optional("as_of", read_instant), _fixed_place(given)
    checkpoint = resolve_checkpoint(inputs, "checkpoint", given["checkpoint"], missing_ok=False, as_of=as_of)
    assert checkpoint is not None
    trained = TrainedModel(inputs, checkpoint, features)
    all_at_once = bool(trained.predictor) and not given.has("global_batch_size")
    shape = trained.shape_for_predictor(shape, alone=all_at_once) if trained.predictor else shape
    record, size = trained.record, trained.batch_size(shape)
    recipe = replace(record.recipe or Recipe(), splitting=Splitting())
    sources = Sources(inputs, recipe.reading.format)
    files = sources.files(given["source"]) if given.has("source") else []
    dataset = resolve_dataset(inputs)
    trained.list_joins(dataset, literal(given["join_sources"]) if given.has("join_sources") else None)
    earlier = Sources(inputs, recipe.reading.format, argument="history")
    history = _history(given, earlier, recipe, dataset)
    if dataset and earlier.tables:
        raise ConfigurationError("history is a table, which needs source in place of dataset.")
    if dataset:
        as_is = trained.uses_raw_columns(dataset, keep)
        rows = trained.rows_of(dataset, dataset.splits, () if as_is else keep, predicting=True, history=history)
    else:
        recipe = replace(recipe, reading=replace(recipe.reading, tables=[*sources.tables, *earlier.tables]))
        rows = trained.prepare(recipe, {"predict": files}, keep, history, predicting=True)
    prefix = check_uri(given.optional("output_prefix", as_text) or store.uri("predictions"), "output_prefix")
    identity = {
        **keys.of_model(trained.model, shape, None if all_at_once else size),
        **trained.identity,
        "checkpoint_uri": checkpoint.uri,
        "keep_columns": keep,
        "rows": dataset.uri if dataset else [file.id if file.table else file.id_by_name for file in files],
        "prefix": prefix,
        **({} if single_file else {"single_file": False}),
        **({"feature_columns": features} if features else {}),
        **({"skip_row_schema": True} if given.read("skip_row_schema", as_bool) else {}),
        **({"output_uri": fixed} if fixed else {}),
        **({"history": [file.id for file in history]} if history else {}),
    }
    # A retry of the same work writes to the same folder, so that it cannot leave two.
    memo = inputs.record.memo
    if inputs.record.returned or memo.get("identity") != digest(identity):
        memo = {"identity": digest(identity), "output": fixed or f"{prefix.rstrip('/')}/{inputs.task.new_name()}"}
    spec = PredictSpec(
        checkpoint.uri, trained.model, shape, size, rows.uri, rows.request, keep, memo["output"], single_file
    )
    spec = replace(spec, replaces=bool(fixed), model_version=resolved_version(inputs, "checkpoint", as_of))
    spec = trained.for_job(replace(spec, all_at_once=all_at_once))
    uploads = sources.uploads | earlier.uploads | trained.uploads
    return Plan(identity, trained.environment, spec, imports=record.imports, uploads=uploads, memo=memo)
