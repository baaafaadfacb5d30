"""The `source` argument: patterns, a DataFrame or records, as files that the cluster can read."""

import hashlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_rayxla.data.sources.listing import Lister
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import Reading, SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError, name_some
from airflow_provider_rayxla.store.datasets.sources import fixed_part, located


def _json_default(value: Any) -> Any:
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigurationError(f"source has a record with a {type(value).__name__}. Pass JSON values, or a DataFrame.")


class Sources:
    """Lists the files of an argument such as `source`. See `Lister` for `uploads` and `tables`."""

    def __init__(
        self,
        inputs: Inputs,
        format: str | None,
        options: Json | None = None,
        *,
        missing_ok: bool = False,
        argument: str = "source",
    ) -> None:
        self.inputs, self.store, self.argument = inputs, inputs.store, argument
        self._lister = Lister(
            inputs.store, inputs.environment.base, format, options or {}, missing_ok, inputs.record.pins
        )
        self.uploads, self.tables = self._lister.uploads, self._lister.tables

    @property
    def reading(self) -> Reading:
        return self._lister.reading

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
                f"{self.argument} is {repr(source)[:200]}, but must be a URI, path or glob, a list of them, "
                "a DataFrame or a list of records."
            )
        if not items and not self._lister.missing_ok:
            raise SourceError("source is an empty list. If that is expected, pass missing_ok=True.")
        patterns, known = list(map(os.fspath, items)), len(self.tables)
        files, base = self._lister.files(patterns), self._lister.base
        for table in self.tables[known:]:
            kind = table.format.capitalize()
            self.inputs.log.info("[rayxla] The %s table %s is read at version %s.", kind, table.name, table.version)
        in_catalog = "catalog" in self._lister.options
        self.inputs.seen.reads += [
            f"iceberg://catalog/{one}" if in_catalog else fixed_part(located(one, base)) for one in patterns
        ]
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
        key = f"{self.argument} (checksum)"
        contents[key] = f"{contents.get(key, '')} {checksum[:12]}".lstrip()
        return SourceFile(file_name, uri, len(data), checksum, format)
