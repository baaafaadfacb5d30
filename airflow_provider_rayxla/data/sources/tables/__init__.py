"""Delta and Iceberg tables as source files. Their own libraries say which files and rows a version has."""

from pathlib import Path

from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.dataset import SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.tables import Table
from airflow_provider_rayxla.store.root import Store


def read(
    store: Store, name: str, format: str, options: Json, pins: dict[str, str | None], uploads: dict[str, bytes | Path]
) -> tuple[Table, list[SourceFile]]:
    """List the data files of a table. Its version is remembered in `pins`, so that a retry reads the same one."""
    try:
        # Airflow needs pyarrow and a format's library only if it reads a table of that format.
        if format == "delta":
            from airflow_provider_rayxla.data.sources.tables.delta import opened as open_delta
        else:
            from airflow_provider_rayxla.data.sources.tables.iceberg import opened as open_iceberg
        from airflow_provider_rayxla.data.sources.tables.snapshot import as_sources
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"The {format.capitalize()} table {name} needs the module {error.name!r} in Airflow. "
            f"Install airflow-provider-rayxla[{format}] there. The cluster needs nothing."
        ) from None
    key = f"table {digest([name, options.get('version')])}"
    opened = open_delta if format == "delta" else open_iceberg
    with opened(store.storage.sources, name, options, pins.get(key)) as snapshot:
        pins[key] = snapshot.pin
        return as_sources(store, snapshot, options, uploads)
