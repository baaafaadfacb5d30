"""Planning a preprocessing job, or finding that the cache has its dataset."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from airflow_provider_rayxla.jobs.packaging.archives import Archive
from airflow_provider_rayxla.jobs.packaging.import_graph import checksums, module_file, reachable
from airflow_provider_rayxla.planning.arguments import (
    Arguments,
    as_bool,
    as_choice,
    as_dict,
    as_names,
    as_number,
    literal,
)
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.references import resolve_state
from airflow_provider_rayxla.planning.runtime_env import in_environment
from airflow_provider_rayxla.planning.sources import Sources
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
from airflow_provider_rayxla.rows.read_options import FORMATS, check_read_options
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.datasets.cache import Cache, describe_result
from airflow_provider_rayxla.store.datasets.misses import explain_miss


def plan(inputs: Inputs) -> Plan:
    environment, cache = inputs.environment, Cache(inputs.store)
    format = inputs.given.optional("format", as_choice, FORMATS)
    sources = Sources(inputs.store, environment.base, format, missing_ok=inputs.given.read("missing_ok", as_bool))
    request = _request(inputs, sources)
    identity = {"request": keys.request_key(inputs.store, request), "refresh": request.refresh}
    if dataset := cache.lookup(request):
        cache.remember(inputs.task, request, dataset)
        return Plan(identity, environment, ready=replace(describe_result(dataset, len(request.files), 0), cache="hit"))
    earlier, earlier_state = cache.last_request(inputs.task)
    reason = explain_miss(
        earlier.fitted(earlier_state) if earlier and earlier_state and not request.fit else earlier, request
    )
    transform, uploads = request.recipe.preparation.transform, dict(sources.uploads)
    if transform and transform.code_uri:
        uploads[transform.code_uri] = Archive.of({name: environment.files[name] for name in transform.code}).data
    # The job gets only the files that the cache key covers. Code that reaches for more fails, and is never stale.
    functions = [function for function in (transform, request.fit) if function]
    covered = {name: environment.files[name] for function in functions for name in function.code}
    shipped = replace(environment, files={**covered, **_imported_files(inputs)})
    # Archived now and compared after, so that a deploy in the meantime cannot run under the old key.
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
    given, transform, fit = inputs.given, _function(inputs, "transform"), _function(inputs, "fit")
    reading = Reading(sources.format, check_read_options(sources.format, given.read("read_options", as_dict)))
    state_uri, fitted_on = resolve_state(inputs, reading, can_fit=fit is not None)
    preparation = Preparation(
        transform=transform,
        batch_format=given.read("batch_format", as_choice, ("pandas", "pyarrow", "numpy")),
        state_uri=state_uri,
        imports=given.read("imports", as_names),
        cache_version=_cache_version(inputs, transform),
    )
    source, splitting = literal(given["source"]), _splitting(given)
    if not isinstance(source, Mapping):
        listed = {WHOLE if splitting.splits else "train": sources.files(source)}
    elif splitting.splits:
        raise ConfigurationError("source is a dict, which gives the splits itself. Leave `splits` out.")
    else:
        listed = sources.by_split(source)
    if splitting.splits and any(_lies_in_hash(file, reading, splitting) for file in listed[WHOLE]):
        splitting = replace(splitting, by_content=True)
    recipe = Recipe(reading, splitting, in_environment(preparation, inputs.environment))
    request = Request(recipe, listed, None if state_uri else fit, given.read("refresh", as_bool), fitted_on)
    if not request.files or (not request.training_files and (request.fit or "train" in listed)):
        wanted = source.get("train", source) if isinstance(source, Mapping) else source
        raise SourceError(f"There is nothing to train on: no file matches {wanted}.")
    return request


def _lies_in_hash(file: SourceFile, reading: Reading, splitting: Splitting) -> bool:
    """Whether a hash of the rows as they are read would depend on where the file lies."""
    if reading.format == "bytes":
        return file.place is not None and (not splitting.split_hash_by or "path" in splitting.split_hash_by)
    from_folders = reading.format != "text" and reading.read_options.get("hive_columns", True)
    return bool(from_folders and not splitting.split_hash_by and "=" in file.name.rpartition("/")[0])


def _cache_version(inputs: Inputs, transform: Function | None) -> str | None:
    version = str(inputs.given["cache_version"]) if inputs.given.has("cache_version") else None
    # With a transform, the files behind `imports` count as its code. Without one they can still change the reading.
    imported = {} if transform else checksums(_imported_files(inputs))
    return f"{version}+{digest(imported)}" if imported else version


def _imported_files(inputs: Inputs, *modules: str) -> dict[str, Path]:
    return reachable(inputs.environment.files, [*inputs.given.read("imports", as_names), *modules])


def _function(inputs: Inputs, name: str) -> Function | None:
    reference, kwargs = inputs.reference(name), inputs.given.read(f"{name}_kwargs", as_dict)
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
    files = _imported_files(inputs, module)
    code_uri = inputs.store.content_uri("code", Archive.of(files).data, ".zip") if files else None
    return Function(reference, kwargs, checksums(files), code_uri, digest(json.dumps(sorted(kwargs.items()))))


def _splitting(given: Arguments) -> Splitting:
    shares = given.read("splits", as_dict)
    splits = {name: as_number(f"splits[{name!r}]", share, minimum=0) for name, share in shares.items()}
    hash_by = sorted(set(given.read("split_hash_by", as_names)))
    if splits and not math.isclose(sum(splits.values()), 1, abs_tol=1e-6):
        raise ConfigurationError(f"splits add up to {sum(splits.values()):g}, not 1, so rows would be lost: {splits}")
    if hash_by and not splits:
        raise ConfigurationError("split_hash_by is given, but no splits.")
    if given.has("fit") and splits and not splits.get("train"):
        raise ConfigurationError(f"fit needs a split named 'train', but splits is {splits}.")
    return Splitting(splits or None, hash_by)
