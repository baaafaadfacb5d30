"""The folder of a DAG file. If the file is inside a zip archive, the archive is unpacked first."""

import zipfile
from pathlib import Path

from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.base import file_sha256


def folder_of(dag_file: Path) -> Path:
    archive = next((parent for parent in dag_file.parents if parent.is_file()), None)
    if archive is None:
        return dag_file.parent

    def unpack(folder: Path) -> None:
        with zipfile.ZipFile(archive) as files:
            for info in files.infolist():
                path = Path(files.extract(info, folder))
                path.chmod(path.stat().st_mode | (info.external_attr >> 16 & 0o100))

    return node_cache.made_once("dags", file_sha256(archive)[:32], unpack) / dag_file.parent.relative_to(archive)
