"""Delta and Iceberg tables as source files. Their own libraries say which files and rows a version has."""

from importlib import import_module
from pathlib import Path

from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.dataset import SourceFile
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.tables import Table


def read(
    inputs: Inputs, name: str, format: str, options: Json, uploads: dict[str, bytes | Path]
) -> tuple[Table, list[SourceFile]]:
    """The version is found once, so that an automatic retry is the same job even if the table has moved on."""
    try:
        library, snapshots = import_module(f"{__package__}.{format}"), import_module(f"{__package__}.snapshot")
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"The {format.capitalize()} table {name} needs the module {error.name!r} in Airflow. "
            f"Install airflow-provider-rayxla[{format}] there. The cluster needs nothing."
        ) from None
    pins, key = inputs.record.pins, f"table {digest([name, options.get('version')])}"
    with library.opened(inputs.store.storage.sources, name, options, pins.get(key)) as snapshot:
        pins[key] = snapshot.pin
        inputs.log.info("[rayxla] The %s table %s is read at version %s.", format.capitalize(), name, snapshot.version)
        found: tuple[Table, list[SourceFile]] = snapshots.as_sources(inputs.store, snapshot, options, uploads)
    return found
