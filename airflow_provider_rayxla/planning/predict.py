"""Planning a batch prediction."""

from dataclasses import replace

from airflow_provider_rayxla.planning.arguments import as_bool, as_names, as_text
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.references import resolve_checkpoint, resolve_dataset
from airflow_provider_rayxla.planning.resources import worker_shape
from airflow_provider_rayxla.planning.sources import Sources
from airflow_provider_rayxla.planning.trained_model import TrainedModel
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.dataset import Recipe, Splitting
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.predict import PredictSpec
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.backends.storage import check_uri


def plan(inputs: Inputs) -> Plan:
    given, store = inputs.given, inputs.store
    if given.has("source") == given.has("dataset"):
        raise ConfigurationError("Give either source (raw files) or dataset (a preprocessing task's result).")
    shape, keep = worker_shape(given, independent=True), given.read("keep_columns", as_names)
    features = sorted(set(given.read("feature_columns", as_names)))
    single_file = given.read("single_file", as_bool)
    checkpoint = resolve_checkpoint(inputs, "checkpoint", given["checkpoint"], missing_ok=False)
    assert checkpoint is not None
    trained = TrainedModel(inputs, checkpoint, features)
    record, size = trained.record, trained.batch_size(shape)
    recipe = replace(record.recipe or Recipe(), splitting=Splitting())
    sources = Sources(inputs, recipe.reading.format)
    files = sources.files(given["source"]) if given.has("source") else []
    if dataset := resolve_dataset(inputs):
        # A transform may have changed the values of a column in `keep_columns`. So the dataset's own columns are used
        # only if no transform was involved.
        raw = not any(one.preparation.transform for one in (recipe, dataset.record.recipe))
        as_is = raw and set(keep) <= set(dataset.columns) and trained.is_as_trained(dataset)
        rows = trained.rows_of(dataset, dataset.splits, () if as_is else keep, predicting=True)
    else:
        recipe = replace(recipe, reading=replace(recipe.reading, tables=sources.tables))
        rows = trained.prepare(recipe, {"predict": files}, keep, predicting=True)
    prefix = check_uri(given.optional("output_prefix", as_text) or store.uri("predictions"), "output_prefix")
    identity = {
        **keys.of_model(record.model_spec, shape, size),
        "checkpoint_uri": checkpoint.uri,
        "keep_columns": keep,
        "rows": dataset.uri if dataset else [file.id if file.table else file.id_by_name for file in files],
        "prefix": prefix,
        **({} if single_file else {"single_file": False}),
        **({"feature_columns": features} if features else {}),
    }
    # A retry of the same work writes to the same folder, so that it cannot leave two.
    memo = inputs.record.memo
    if inputs.record.returned or memo.get("identity") != digest(identity):
        memo = {"identity": digest(identity), "output": f"{prefix.rstrip('/')}/{inputs.task.new_name()}"}
    spec = PredictSpec(
        checkpoint.uri, record.model_spec, shape, size, rows.uri, rows.request, keep, memo["output"], single_file
    )
    return Plan(identity, trained.environment, spec, imports=record.imports, uploads=sources.uploads, memo=memo)
