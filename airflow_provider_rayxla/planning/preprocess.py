"""Planning a preprocessing job, or finding that the cache has its dataset."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from airflow_provider_rayxla.data.read_options import FORMATS, check_read_options
from airflow_provider_rayxla.jobs.packaging.archives import Archive
from airflow_provider_rayxla.jobs.packaging.import_graph import checksums, module_file, reachable
from airflow_provider_rayxla.planning.arguments import as_bool, as_choice, as_dict, as_names, literal
from airflow_provider_rayxla.planning.joins import read_grouping, read_joins
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.references import resolve_state
from airflow_provider_rayxla.planning.runtime_env import in_environment
from airflow_provider_rayxla.planning.sources import Sources
from airflow_provider_rayxla.planning.splitting import read_splitting
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.dataset import (
    WHOLE,
    Function,
    Preparation,
    Reading,
    Recipe,
    Request,
    SourceFile,
    Splitting,
)
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError, did_you_mean
from airflow_provider_rayxla.protocol.preprocess import PreprocessSpec
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets.cache import Cache, describe_result
from airflow_provider_rayxla.store.datasets.file_times import FileTimes
from airflow_provider_rayxla.store.datasets.misses import explain_miss


def plan(inputs: Inputs) -> Plan:
    environment, cache = inputs.environment, Cache(inputs.store)
    format = inputs.given.optional("format", as_choice, FORMATS)
    options = check_read_options(format, inputs.given.read("read_options", as_dict))
    sources = Sources(inputs, format, options, missing_ok=inputs.given.read("missing_ok", as_bool))
    request = _request(inputs, sources)
    identity = {"request": keys.request_key(inputs.store, request), "refresh": request.refresh}
    if by_time := request.recipe.splitting.by_time:
        periods = "; ".join(f"{split} has {by_time.period(split)}" for split in by_time.starts)
        inputs.log.info("[rayxla] The splits by time: %s.", periods)
    request = FileTimes(inputs.store, request).applied() if request.lacks_times else request
    preparation = request.recipe.preparation
    functions = [function for function in (preparation.transform, preparation.row_schema, request.fit) if function]
    inputs.seen.code = {name: checksum for function in functions for name, checksum in function.code.items()}
    if dataset := cache.lookup(request):
        inputs.seen.dataset = dataset
        cache.remember(inputs.task, request, dataset)
        return Plan(identity, environment, ready=replace(describe_result(dataset, 0), cache="hit"))
    earlier, earlier_state = cache.last_request(inputs.task)
    reason = explain_miss(
        earlier.fitted(earlier_state) if earlier and earlier_state and not request.fit else earlier, request
    )
    uploads = dict(sources.uploads)
    if preparation.code_uri:
        uploads[preparation.code_uri] = Archive.of({name: environment.files[name] for name in functions[0].code}).data
    # The job gets only the files that the cache key covers. Code that uses any other file then fails, instead of
    # leaving cached rows that an edit of that file would not invalidate.
    covered = {name: environment.files[name] for name in inputs.seen.code}
    shipped = replace(environment, files={**covered, **_imported_files(inputs)})
    # Reading `archive` packs the files, and their checksums are compared afterwards. So code that was deployed since
    # the key was computed cannot run under that key.
    if shipped.archive and not all(function.code.items() <= checksums(covered).items() for function in functions):
        raise SourceError("The code in working_dir changed while the task was starting. Run it again.")
    return Plan(
        identity,
        shipped,
        PreprocessSpec(request, reason, earlier_state),
        result_usable=request.refresh,
        uploads=uploads,
        notes=[f"The cache does not have this dataset: {reason}."],
    )


def _request(inputs: Inputs, sources: Sources) -> Request:
    given, fit = inputs.given, _function(inputs, "fit")
    transform, row_schema = _function(inputs, "transform", "row_schema"), _function(inputs, "row_schema", "transform")
    extends = given.has("extend_from")
    if extends and (given.has("state_from") or fit is None):
        raise ConfigurationError("extend_from gives a state to `fit`, so it needs `fit`, and no state_from.")
    source, splitting = literal(given["source"]), read_splitting(given, inputs.interval_end or inputs.task.logical_date)
    if not isinstance(source, Mapping):
        listed = {WHOLE if splitting.splits or splitting.by_time else "train": sources.files(source)}
    elif splitting.splits or splitting.by_time:
        raise ConfigurationError("source is a dict, which gives the splits itself. Leave `splits` out.")
    else:
        listed = sources.by_split(source)
    reading, grouping = sources.reading, read_grouping(given)
    joins, joined = read_joins(inputs, sources.uploads)
    earlier, fitted_on = resolve_state(inputs, "extend_from" if extends else "state_from", reading, can_fit=bool(fit))
    state_uri, previous = (None, earlier) if extends else (earlier, None)
    preparation = Preparation(
        transform=transform,
        batch_format=given.read("batch_format", as_choice, ("pandas", "pyarrow", "numpy")),
        state_uri=state_uri,
        imports=given.read("imports", as_names),
        cache_version=_cache_version(inputs, transform),
        joins=joins,
        grouping=grouping,
        row_schema=row_schema,
    )
    if splitting.splits and any(_hash_depends_on_path(file, reading, splitting) for file in listed[WHOLE]):
        splitting = replace(splitting, by_content=True)
    recipe = Recipe(
        reading,
        splitting,
        in_environment(preparation, inputs.environment),
        feature_columns=sorted(set(given.read("feature_columns", as_names))),
        allow_batch_dependence=given.read("allow_batch_dependence", as_bool),
    )
    refresh = given.read("refresh", as_bool)
    request = Request(recipe, listed, None if state_uri else fit, refresh, fitted_on, extends, previous, joined=joined)
    if not request.files or (not request.training_files and (request.fit or "train" in listed)):
        wanted = source.get("train", source) if isinstance(source, Mapping) else source
        lacking = "no rows, or none that pass the filter, are in" if sources.tables else "no file matches"
        raise SourceError(f"There is nothing to train on: {lacking} {wanted}.")
    return request


def _hash_depends_on_path(file: SourceFile, reading: Reading, splitting: Splitting) -> bool:
    """Whether the hash that splits the file's rows would change if the file were moved."""
    if file.table:
        return True
    if reading.format == "bytes":
        return file.place is not None and (not splitting.split_hash_by or "path" in splitting.split_hash_by)
    from_folders = reading.format != "text" and reading.read_options.get("hive_columns", True)
    return bool(from_folders and not splitting.split_hash_by and "=" in file.name.rpartition("/")[0])


def _cache_version(inputs: Inputs, transform: Function | None) -> str | None:
    version = str(inputs.given["cache_version"]) if inputs.given.has("cache_version") else None
    # With a transform, the modules in `imports` count as its code and are in the key already. Without one, they can
    # still change how files are read, so their checksums go into the version.
    imported = {} if transform else checksums(_imported_files(inputs))
    return f"{version}+{digest(imported)}" if imported else version


def _imported_files(inputs: Inputs, *modules: str) -> dict[str, Path]:
    return reachable(inputs.environment.files, [*inputs.given.read("imports", as_names), *modules])


def _function(inputs: Inputs, name: str, archived_with: str | None = None) -> Function | None:
    """`archived_with` names another argument, whose code a trained model needs beside this one's."""
    reference = inputs.reference(name)
    kwargs = {} if name == "row_schema" else inputs.given.read(f"{name}_kwargs", as_dict)
    if reference is None:
        if kwargs:
            raise ConfigurationError(f"{name}_kwargs is given, but no {name}.")
        return None
    module, shipped = reference.partition(":")[0], inputs.environment.files
    if module_file(shipped, module) is None and not inputs.given.has("cache_version"):
        near = did_you_mean(module, (file.removesuffix(".py").replace("/", ".") for file in shipped))
        raise ConfigurationError(
            f"{name} is {reference!r}, whose module is not in working_dir.{near} "
            "If it is installed on the cluster, the cache cannot see its code change: "
            "pass cache_version, and raise it with each change."
        )
    other = inputs.reference(archived_with) if archived_with else None
    files = _imported_files(inputs, module, *([other.partition(":")[0]] if other else []))
    code_uri = inputs.store.content_uri("code", Archive.of(files).data, ".zip") if files else None
    return Function(reference, kwargs, checksums(files), code_uri, digest(json.dumps(sorted(kwargs.items()))))
