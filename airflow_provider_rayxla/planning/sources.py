"""The `source` argument: patterns, a DataFrame or records, as files that the cluster can read."""

import hashlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.dataset import SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError, SourceError, name_some
from airflow_provider_rayxla.store.datasets.sources import list_sources, with_places
from airflow_provider_rayxla.store.root import Store


def _json_default(value: Any) -> Any:
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigurationError(f"source has a record with a {type(value).__name__}. Pass JSON values, or a DataFrame.")


class Sources:
    """Lists sources. `uploads` gathers those that only this worker has, by the URI where a job will read them."""

    def __init__(self, store: Store, base: Path, format: str | None, *, missing_ok: bool = False) -> None:
        self.store, self.base, self.format, self.missing_ok = store, base, format, missing_ok
        self.uploads: dict[str, bytes | Path] = {}

    def files(self, source: Any) -> list[SourceFile]:
        """The files of one split."""
        if hasattr(source, "to_parquet") or hasattr(source, "write_parquet"):
            buffer = io.BytesIO()
            (source.to_parquet if hasattr(source, "to_parquet") else source.write_parquet)(buffer)
            return [self._hold(buffer.getvalue(), "dataframe", "parquet")]
        source = arguments.literal(source)
        items: Any = [source] if isinstance(source, str | os.PathLike) else source
        if isinstance(items, Sequence) and items and all(isinstance(item, Mapping) for item in items):
            lines = (json.dumps({**item}, default=_json_default) + "\n" for item in items)
            return [self._hold("".join(lines).encode(), "records", "jsonl")]
        if not isinstance(items, Sequence) or not all(isinstance(item, str | os.PathLike) and item for item in items):
            raise ConfigurationError(
                f"source is {repr(source)[:200]}, but must be a URI, path or glob, a list of them, "
                "a DataFrame or a list of records."
            )
        if not items and not self.missing_ok:
            raise SourceError("source is an empty list. If that is expected, pass missing_ok=True.")
        patterns = list(map(os.fspath, items))
        files = list_sources(self.store, patterns, self.base, missing_ok=self.missing_ok)
        self.uploads.update({file.uri: Path(file.name) for file in files if file.uploaded})
        return with_places(files, patterns, self.base, by_path=self.format == "bytes")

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

    def _hold(self, data: bytes, name: str, format: str) -> SourceFile:
        checksum = hashlib.sha256(data).hexdigest()
        file_name = f"{name}-{checksum[:8]}.{format}"
        uri = self.store.upload_uri(checksum, file_name)
        self.uploads[uri] = data
        return SourceFile(file_name, uri, len(data), checksum, format)
