"""The `source` argument: patterns, a DataFrame or records, as files that the cluster can read."""

import hashlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.data.read_options import TABLE_FORMATS
from airflow_provider_rayxla.planning import arguments, tables
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError, name_some
from airflow_provider_rayxla.protocol.tables import Table
from airflow_provider_rayxla.store.datasets.sources import fixed_part, list_sources, located, with_places


def _json_default(value: Any) -> Any:
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigurationError(f"source has a record with a {type(value).__name__}. Pass JSON values, or a DataFrame.")


class Sources:
    """Lists the files of the `source` argument. `table_options` are the `read_options` that apply to tables.

    It collects two things along the way. `uploads` has the data that only this Airflow worker can read, by the URI from
    which the job will read it. `tables` has the Delta and Iceberg tables that were listed.
    """

    def __init__(
        self, inputs: Inputs, format: str | None, table_options: Json | None = None, *, missing_ok: bool = False
    ) -> None:
        self.inputs, self.store, self.base = inputs, inputs.store, inputs.environment.base
        self.format, self.table_options, self.missing_ok = format, table_options or {}, missing_ok
        self.uploads: dict[str, bytes | Path] = {}
        self.tables: list[Table] = []

    def files(self, source: Any) -> list[SourceFile]:
        """The files of one split."""
        if hasattr(source, "to_parquet") or hasattr(source, "write_parquet"):
            buffer = io.BytesIO()
            (source.to_parquet if hasattr(source, "to_parquet") else source.write_parquet)(buffer)
            return [self._as_upload(buffer.getvalue(), "dataframe", "parquet")]
        source = arguments.literal(source)
        items: Any = [source] if isinstance(source, str | os.PathLike) else source
        if isinstance(items, Sequence) and items and all(isinstance(item, Mapping) for item in items):
            lines = (json.dumps({**item}, default=_json_default) + "\n" for item in items)
            return [self._as_upload("".join(lines).encode(), "records", "jsonl")]
        if not isinstance(items, Sequence) or not all(isinstance(item, str | os.PathLike) and item for item in items):
            raise ConfigurationError(
                f"source is {repr(source)[:200]}, but must be a URI, path or glob, a list of them, "
                "a DataFrame or a list of records."
            )
        if not items and not self.missing_ok:
            raise SourceError("source is an empty list. If that is expected, pass missing_ok=True.")
        patterns = list(map(os.fspath, items))
        files = self._listed(patterns)
        in_catalog = "catalog" in self.table_options
        self.inputs.seen.reads += [
            f"iceberg://catalog/{one}" if in_catalog else fixed_part(located(one, self.base)) for one in patterns
        ]
        self.uploads.update({file.uri: Path(file.name) for file in files if file.uploaded})
        return with_places(files, patterns, self.base, by_path=self.format == "bytes")

    def _listed(self, patterns: list[str]) -> list[SourceFile]:
        format = "iceberg" if "catalog" in self.table_options else self.format
        if format is not None and format in TABLE_FORMATS:
            places = patterns if "catalog" in self.table_options else [located(one, self.base) for one in patterns]
            return [file for place in dict.fromkeys(places) for file in self._table(place, format)]
        read_table = self._table if self.format in (None, "parquet") else None
        return list_sources(self.store, patterns, self.base, missing_ok=self.missing_ok, read_table=read_table)

    def _table(self, place: str, format: str) -> list[SourceFile]:
        table, files = tables.read(self.inputs, place.rstrip("/"), format, self.table_options, self.uploads)
        self.tables.append(table)
        return files

    def by_split(self, source: Mapping[str, Any]) -> dict[str, list[SourceFile]]:
        listed = {str(split): self.files(patterns) for split, patterns in source.items()}
        seen: dict[str, str] = {}
        for split, files in listed.items():
            if shared := [file.name for file in files if seen.setdefault(file.name, split) != split]:
                raise ConfigurationError(
                    f"source puts {name_some(shared, 3)} in both {seen[shared[0]]!r} and {split!r}, "
                    "so a model would be judged on rows that it has seen. Make the patterns disjoint."
                )
        return listed

    def _as_upload(self, data: bytes, name: str, format: str) -> SourceFile:
        checksum = hashlib.sha256(data).hexdigest()
        file_name = f"{name}-{checksum[:8]}.{format}"
        uri = self.store.upload_uri(checksum, file_name)
        self.uploads[uri] = data
        contents = self.inputs.seen.contents
        contents["source (checksum)"] = f"{contents.get('source (checksum)', '')} {checksum[:12]}".lstrip()
        return SourceFile(file_name, uri, len(data), checksum, format)
