"""What the tasks behind a model showed when it was promoted.

A Clear replaces a task's XCom, and deleting its run removes it. So a promotion copies what the pages compare with.
"""

from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.execution.task_instance import TaskNotes
from airflow_provider_rayxla.execution.watcher import PROGRESS_KEY
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json, from_json
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.store.models.measured import Measured
from airflow_provider_rayxla.store.root import Store

_KEYS = {"facts": xcom.FACTS_KEY, "data": xcom.DATA_KEY, "progress": PROGRESS_KEY}


@dataclass(frozen=True)
class _Expected:
    """A task's XCom belongs to the model only if its `part` has this `value` under `field`."""

    part: str
    field: str
    value: str | None
    has_data: bool


def _shown_by(task: Json, expected: _Expected) -> Json | None:
    """None if the task has run again, is gone, or cannot be read. None of these stops a promotion."""
    notes = TaskNotes(from_json(TaskRef, task))
    # Airflow logs an error for a key that does not exist, so only those that the task has are asked for.
    parts = {"facts", expected.part, *(["data"] if expected.has_data else [])}
    with suppress(Exception):
        shown = {part: notes.get(_KEYS[part]) for part in sorted(parts)}
        if shown[expected.part][expected.field] == expected.value and isinstance(shown["facts"], dict):
            progress = shown.get("progress") or {}
            return shown | {"progress": {name: progress.get(name) for name in ("curves", "versions")}}
    return None


def take(made_by: Json, record: CheckpointMetadata | None, candidate: Measured) -> Json:
    """What each task of `made_by` shows, under the same keys, if that is still what it showed for this model."""
    run_uri, dataset_uri = (record.run_uri, record.dataset_uri) if record else (None, None)
    expected = {
        "trained_by": _Expected("progress", "run_uri", run_uri, bool(dataset_uri)),
        "evaluated_by": _Expected("progress", "job_id", candidate.job_id, bool(candidate.dataset_uri)),
        "prepared_by": _Expected("data", "uri", dataset_uri, True),
    }
    return {key: shown for key, task in made_by.items() if task and (shown := _shown_by(task, expected[key]))}


def with_instance_ids(made_by: Json, snapshot: Json) -> Json:
    """Airflow gives each try of a task instance an id, by which the pages tell whether the task has run again."""
    ids = {key: shown["facts"].get("instance_id") for key, shown in snapshot.items()}
    return {key: {**task, "instance_id": ids[key]} if ids.get(key) else task for key, task in made_by.items()}


def put(store: Store, snapshot: Json) -> str | None:
    document = store.encode("snapshot", snapshot)
    return store.put(store.content_uri("uploads", document, "/snapshot.json"), document) if snapshot else None
