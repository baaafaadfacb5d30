"""The current folder of a job's workers: a copy of the job's own `working_dir`, which they are free to write to."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from airflow_provider_rayxla.cluster.runtime import object_store
from airflow_provider_rayxla.protocol import script_arguments
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset

# The modification time of the unpacked files, so that they are older than anything that a run writes. It is in 1980,
# because the user's code may zip them, and a zip file cannot hold an earlier time.
_LONG_AGO = 315_619_200


@contextlib.contextmanager
def workspace(storage: Storage, code_uri: str | None, *owner: object) -> Iterator[Path]:
    """Enter the folder that the workers of `owner` share on this node. The last one to leave removes it.

    A job without `working_dir` gets an empty folder and does not enter it, so its relative paths keep their meaning.
    """

    def fill(folder: Path) -> None:
        if code_uri:
            node_cache.unpack_code(storage, code_uri, folder)
            for path in folder.rglob("*"):
                os.utime(path, (_LONG_AGO, _LONG_AGO))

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
