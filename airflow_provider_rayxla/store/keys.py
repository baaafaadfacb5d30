"""What is hashed into the keys of cached data, finished runs and running jobs.

The entries are written out here, so that renaming or adding a dataclass field does not invalidate anyone's cache. Never
change the name of an entry, and hash a new entry only when its value is not the default. tests/released pins the keys.
"""

from dataclasses import replace

from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Function, Recipe, Request
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.root import Store


def _of_function(function: Function | None) -> Json | None:
    if function is None:
        return None
    return {
        "reference": function.reference,
        "kwargs": function.kwargs,
        "kwargs_order": function.kwargs_order,
        "code": function.code,
        "code_uri": function.code_uri,
    }


def _of_columns(columns: list[RawColumn]) -> list[object]:
    return [[column.name, column.type, column.null_form, column.categories] for column in columns]


def types_key(columns: list[RawColumn]) -> str:
    return digest([[column.name, column.type] for column in columns])


def recipe_key(store: Store, recipe: Recipe) -> str:
    reading, splitting, preparation = recipe.reading, recipe.splitting, recipe.preparation
    hashed: Json = {
        "reading": {
            "format": reading.format,
            "read_options": reading.read_options,
            "reader_version": 1,
        },
        "splitting": {"splits": splitting.splits, "split_hash_by": splitting.split_hash_by},
        "preparation": {
            "transform": _of_function(preparation.transform),
            "batch_format": preparation.batch_format,
            "state_uri": preparation.state_uri,
            "imports": preparation.imports,
            "runtime_env": preparation.runtime_env,
            "variables": preparation.variables,
            "cache_version": preparation.cache_version,
        },
        "carried": recipe.carried,
    }
    grouping = preparation.grouping
    if splitting.by_content:
        hashed["by_content"] = True
    if splitting.mixed:
        hashed["mixed"] = splitting.mixed
    if contract := recipe.contract:
        hashed["contract"] = [_of_columns(contract.raw), contract.prepared, contract.complete]
    if recipe.predicting:
        hashed["predicting"] = True
    since_format_3 = {
        "feature_columns": recipe.feature_columns,
        "null_values": recipe.null_values,
        "lenient_arguments": recipe.lenient_arguments,
        "allow_batch_dependence": recipe.allow_batch_dependence,
        # A table's files are left out. Each part records what its own rows matched.
        "joins": [join.rule for join in preparation.joins],
        "grouping": grouping and [grouping.group_by, grouping.order_by, grouping.lookback],
        "row_schema": _of_function(preparation.row_schema),
        "lagged": contract and contract.lagged,
    }
    hashed |= {name: value for name, value in since_format_3.items() if value}
    if contract and contract.proof_uri:
        hashed["proof_uri"] = contract.proof_uri
    if contract and contract.withheld != []:
        hashed["withheld"] = contract.withheld
    return digest(store.relative(hashed))


def request_key(store: Store, request: Request) -> str:
    sources = {split: [file.id for file in files] for split, files in request.sources.items()}
    hashed = [recipe_key(store, request.recipe), sources, store.relative(_of_function(request.fit))]
    hashed += [_of_columns(request.fitted_on)] if request.fitted_on else []
    # These change no row, but the manifest records them.
    if tables := request.recipe.reading.tables:
        hashed.append({"tables": [[table.name, table.version] for table in tables]})
    if by_time := request.recipe.splitting.by_time:
        hashed.append({"by_time": [by_time.column, by_time.starts, by_time.nulls]})
        hashed += [] if by_time.end is None else [{"split_end": by_time.end}]
    if request.joined:
        sources_of_joins = [join.source for join in request.recipe.preparation.joins]
        hashed.append({"joined": [listing.version for listing in request.joined]})
        # A model looks for its tables where its dataset says. A state does not depend on that.
        hashed += [] if request.fit else [store.relative(sources_of_joins)]
    if request.history:
        hashed.append({"history": [file.id for file in request.history]})
    if request.extends:
        hashed.append({"previous": store.relative(request.previous) if request.fit else bool(request.previous)})
    return digest(hashed)


def fit_key(store: Store, request: Request) -> str:
    """What the state depends on. The transform is not part of it, nor are the other splits' files."""
    recipe = replace(
        request.recipe,
        reading=replace(request.recipe.reading, tables=[]),
        splitting=replace(request.recipe.splitting, by_time=None),
        preparation=replace(
            request.recipe.preparation, transform=None, batch_format="", grouping=None, row_schema=None
        ),
        feature_columns=[],
        allow_batch_dependence=False,
    )
    return request_key(store, replace(request, recipe=recipe, sources={"train": request.training_files}, history=[]))


def of_model(model: ModelSpec, shape: Shape, global_batch_size: int | None) -> Json:
    """The part that the identities of training, evaluation and prediction share."""
    return {
        "model": {
            "model": model.model,
            "model_kwargs": model.model_kwargs,
            "object_args": model.object_args,
            "collate": model.collate,
            "collate_kwargs": model.collate_kwargs,
            "datamodule": model.datamodule,
            "datamodule_kwargs": model.datamodule_kwargs,
            **({"script": model.script} if model.script else {}),
            **({"predictor": model.predictor} if model.predictor else {}),
        },
        "shape": {
            "device": shape.device,
            "num_workers": shape.num_workers,
            "devices_per_worker": shape.devices_per_worker,
            "strategy": shape.strategy,
            "resources_per_worker": shape.resources_per_worker,
            "scaling_kwargs": shape.scaling_kwargs,
        },
        "global_batch_size": global_batch_size,
    }


def of_training(spec: TrainSpec) -> Json:
    """What makes two training jobs the same, whichever run they write to."""
    return {
        **of_model(spec.model, spec.shape, spec.global_batch_size),
        "seed": spec.seed,
        "dataset_uri": spec.dataset_uri,
        "shuffle": spec.shuffle,
        "trainer_kwargs": spec.trainer_kwargs,
        "monitor": spec.monitor,
        "metric_mode": spec.metric_mode or "min",
        "checkpoint_steps": spec.checkpoint_steps,
        "checkpoint_seconds": spec.checkpoint_seconds,
        "keep_checkpoints": spec.keep_checkpoints,
        "warm_start": spec.warm_start,
        "resume_from": spec.resume_from,
        "max_failures": spec.max_failures,
        "start_etag": spec.start_etag,
        "run_uri": "",
        "reuse_key": None,
        **({"sample_weight": spec.sample_weight} if spec.sample_weight else {}),
        **({"val_batch_size": spec.val_batch_size} if spec.val_batch_size else {}),
        **({"collate_workers": spec.collate_workers} if spec.collate_workers else {}),
        **({"checkpoint_format": spec.checkpoint_format} if spec.checkpoint_format != "file" else {}),
    }
