"""The folder in which a job's workers stand: a copy of `working_dir` that no other job shares."""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from airflow_provider_rayxla.cluster.runtime import object_store
from airflow_provider_rayxla.protocol import script_arguments
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset

# Older than anything that a run writes, and the earliest time that a zip file can hold.
_LONG_AGO = 315_619_200


@contextlib.contextmanager
def workspace(storage: Storage, code_uri: str | None, *owner: object) -> Iterator[Path]:
    """One for each node. Without code it is empty, and relative paths keep their meaning: the workers stay outside."""

    def fill(folder: Path) -> None:
        if code_uri:
            with zipfile.ZipFile(io.BytesIO(node_cache.read_code(storage, code_uri))) as archive:
                for member in archive.infolist():
                    os.utime(archive.extract(member, folder), (_LONG_AGO, _LONG_AGO))

    folder = node_cache.made_once("workspaces", digest(owner), fill)
    try:
        with contextlib.chdir(folder) if code_uri else contextlib.nullcontext():
            yield folder
    finally:
        node_cache.release(folder)


def command_line(
    script: list[str], references: Json, dataset: Dataset | None, training: Dataset | None = None
) -> list[str]:
    """The script's arguments, with paths on this node for its object arguments and its dataset."""
    paths = {name: object_store.get(reference) for name, reference in references.items()}
    if dataset and script_arguments.DATASET in script_arguments.named_in(script):
        paths[script_arguments.DATASET] = str(dataset.local_folder(training))
    return script_arguments.filled(script, paths)
