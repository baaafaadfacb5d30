"""Preprocessing into the cache."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_provider_rayxla.operators.base import Plan
from airflow_provider_rayxla.operators.store_base import BaseStoreJobOperator, Code
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError, did_you_mean

if TYPE_CHECKING:
    from pathlib import Path

    from airflow_provider_rayxla.execution.task_try import Attempt
    from airflow_provider_rayxla.jobs.packaging.environment import Environment
    from airflow_provider_rayxla.planning.sources import Sources
    from airflow_provider_rayxla.store.datasets.recipes import Function, Request, Splitting
    from airflow_provider_rayxla.store.root import Store


class RayPreprocessOperator(BaseStoreJobOperator):
    """Turns source files into Parquet shards in the store, processing only what the cache does not have.

    Returns `dataset_uri`, `state_uri`, `cache`, `rows_by_split`, `files_processed`, `files_reused` and `job_id`.
    """

    template_fields: Sequence[str] = (
        *("source", "missing_ok", "format", "read_options", "transform", "transform_kwargs", "batch_format"),
        *("fit", "fit_kwargs", "state_from", "splits", "split_hash_by", "cache_version", "refresh"),
        *BaseStoreJobOperator.template_fields,
    )
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(
        ("runtime_env", "source", "read_options", "transform_kwargs", "fit_kwargs", "state_from", "splits"), "json"
    )

    def __init__(
        self,
        *,
        source: Any,
        missing_ok: bool | str = False,
        format: str | None = None,
        read_options: Json | str | None = None,
        transform: Code | None = None,
        transform_kwargs: Json | str | None = None,
        batch_format: str = "pandas",
        fit: Code | None = None,
        fit_kwargs: Json | str | None = None,
        state_from: str | Json | None = None,
        splits: Mapping[str, float] | str | None = None,
        split_hash_by: str | Sequence[str] | None = None,
        cache_version: str | int | None = None,
        refresh: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.missing_ok = missing_ok
        self.format = format
        self.read_options = read_options
        self.transform = transform
        self.transform_kwargs = transform_kwargs
        self.batch_format = batch_format
        self.fit = fit
        self.fit_kwargs = fit_kwargs
        self.state_from = state_from
        self.splits = splits
        self.split_hash_by = split_hash_by
        self.cache_version = cache_version
        self.refresh = refresh

    def plan(self, attempt: Attempt, environment: Environment) -> Plan:
        from airflow_provider_rayxla.jobs.packaging.archives import Archive
        from airflow_provider_rayxla.jobs.packaging.import_graph import checksums
        from airflow_provider_rayxla.planning.sources import Sources
        from airflow_provider_rayxla.store.datasets.cache import Cache, describe_result
        from airflow_provider_rayxla.store.datasets.recipes import explain_miss

        store = self.open_store()
        cache = Cache(store)
        sources = Sources(store, environment.base, missing_ok=arguments.as_bool("missing_ok", self.missing_ok))
        request = self._request(attempt, environment, store, sources)
        transform = request.recipe.preparation.transform
        ready = None
        if dataset := cache.lookup(request):
            cache.remember(attempt.task, request, dataset)
            ready = {**describe_result(dataset, len(request.files), 0), "cache": "hit"}

        def params() -> Json:
            earlier, earlier_state = cache.last_request(attempt.task)
            if earlier and earlier_state and not request.fit:
                earlier = earlier.fitted(earlier_state)
            reason = explain_miss(earlier, request)
            self.log.info("[rayxla] The cache does not have this dataset: %s.", reason)
            sources.upload(request.files)
            if transform and transform.code:
                store.put_bytes(
                    "code", Archive.of({name: environment.files[name] for name in transform.code}).data, ".zip"
                )
            # Archived now and compared after, so that a deploy since planning cannot run under the old key.
            if shipped.archive and any(
                checksums({name: environment.files[name] for name in function.code}) != function.code
                for function in filter(None, (transform, request.fit))
            ):
                raise SourceError("The code in working_dir changed while the task was starting. Run it again.")
            return {"request": asdict(request), "reason": reason, "earlier_state": earlier_state}

        # The job gets only the files that the cache key covers. Code that reaches for more fails, and is never stale.
        covered = {name for function in (transform, request.fit) if function for name in function.code}
        covered |= set(self._imported_files(environment, []))
        shipped = environment.narrowed_to({name: environment.files[name] for name in covered})
        return self.job_plan(
            "preprocess",
            shipped,
            {"request": request.key(store), "refresh": request.refresh},
            params,
            ready=ready,
            result_usable=request.refresh,
        )

    def finish(self, attempt: Attempt, value: Any, job_id: str | None) -> Any:
        rows = ", ".join(f"{count:,} {split}" for split, count in value["rows_by_split"].items())
        self.log.info(
            "[rayxla] Cache %s: %s files processed, %s reused. Rows: %s. Dataset: %s",
            *(value["cache"], value["files_processed"], value["files_reused"], rows, value["dataset_uri"]),
        )
        return super().finish(attempt, value, job_id)

    def _request(self, attempt: Attempt, environment: Environment, store: Store, sources: Sources) -> Request:
        from airflow_provider_rayxla.planning.references import resolve_state
        from airflow_provider_rayxla.rows.read_options import FORMATS, check_read_options
        from airflow_provider_rayxla.store.datasets.recipes import (
            WHOLE,
            Preparation,
            Reading,
            Recipe,
            Request,
            describe_environment,
        )

        transform, fit = self._function(environment, store, "transform"), self._function(environment, store, "fit")
        state_uri = resolve_state(attempt, store, self.state_from, can_fit=fit is not None)
        format = None if arguments.unset(self.format) else arguments.as_choice("format", self.format, FORMATS)
        preparation = Preparation(
            transform=transform,
            batch_format=arguments.as_choice("batch_format", self.batch_format, ("pandas", "pyarrow", "numpy")),
            state_uri=state_uri,
            imports=arguments.as_names("imports", self.imports),
            **describe_environment(environment.runtime_env),
            cache_version=self._cache_version(environment, transform),
        )
        source, splitting = arguments.literal(self.source), self._splitting()
        if not isinstance(source, Mapping):
            listed = {WHOLE if splitting.splits else "train": sources.files(source)}
        elif splitting.splits:
            raise ConfigurationError("source is a dict, which gives the splits itself. Leave `splits` out.")
        else:
            listed = sources.by_split(source)
        recipe = Recipe(
            Reading(format, check_read_options(format, arguments.as_dict("read_options", self.read_options))),
            splitting,
            preparation,
        )
        request = Request(recipe, listed, None if state_uri else fit, arguments.as_bool("refresh", self.refresh))
        if not request.files or (not request.training_files and (request.fit or "train" in listed)):
            wanted = source.get("train", source) if isinstance(source, Mapping) else source
            raise SourceError(f"There is nothing to train on: no file matches {wanted}.")
        return request

    def _cache_version(self, environment: Environment, transform: Function | None) -> str | None:
        from airflow_provider_rayxla.jobs.packaging.import_graph import checksums

        version = None if arguments.unset(self.cache_version) else str(self.cache_version)
        # With a transform, the files behind `imports` count as its code. Without one they can still change the reading.
        imported = {} if transform else checksums(self._imported_files(environment, []))
        return f"{version}+{digest(imported)}" if imported else version

    def _imported_files(self, environment: Environment, modules: list[str]) -> dict[str, Path]:
        from airflow_provider_rayxla.jobs.packaging.import_graph import reachable

        return reachable(environment.files, [*arguments.as_names("imports", self.imports), *modules])

    def _function(self, environment: Environment, store: Store, name: str) -> Function | None:
        from airflow_provider_rayxla.jobs.packaging.archives import Archive
        from airflow_provider_rayxla.jobs.packaging.import_graph import checksums, module_file
        from airflow_provider_rayxla.store.datasets.recipes import Function

        reference, kwargs = (
            self.reference(environment, name),
            arguments.as_dict(f"{name}_kwargs", getattr(self, f"{name}_kwargs")),
        )
        if reference is None:
            if kwargs:
                raise ConfigurationError(f"{name}_kwargs is given, but no {name}.")
            return None
        module = reference.partition(":")[0]
        if module_file(environment.files, module) is None and arguments.unset(self.cache_version):
            near = did_you_mean(module, (file.removesuffix(".py").replace("/", ".") for file in environment.files))
            raise ConfigurationError(
                f"{name} is {reference!r}, whose module is not in working_dir.{near} "
                "If it is installed on the cluster, the cache cannot see its code change: "
                "pass cache_version, and raise it with each change."
            )
        files = self._imported_files(environment, [module])
        function = Function(
            reference, kwargs, checksums(files), kwargs_order=digest(json.dumps(sorted(kwargs.items())))
        )
        return (
            replace(function, code_uri=store.content_uri("code", Archive.of(files).data, ".zip")) if files else function
        )

    def _splitting(self) -> Splitting:
        from airflow_provider_rayxla.store.datasets.recipes import Splitting

        given = arguments.as_dict("splits", self.splits)
        splits = {name: arguments.as_number(f"splits[{name!r}]", share, minimum=0) for name, share in given.items()}
        hash_by = sorted(set(arguments.as_names("split_hash_by", self.split_hash_by)))
        if splits and not math.isclose(sum(splits.values()), 1, abs_tol=1e-6):
            raise ConfigurationError(
                f"splits add up to {sum(splits.values()):g}, not 1, so rows would be lost: {splits}"
            )
        if hash_by and not splits:
            raise ConfigurationError("split_hash_by is given, but no splits.")
        if not arguments.unset(self.fit) and splits and not splits.get("train"):
            raise ConfigurationError(f"fit needs a split named 'train', but splits is {splits}.")
        return Splitting(splits or None, hash_by)
