"""One MLflow run for each run of the store, with its evaluations."""

import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.protocol.codec import Json, digest, to_json
from airflow_provider_rayxla.protocol.errors import MlflowError
from airflow_provider_rayxla.protocol.tracking import FILES, RUNNING, Point, TrackedRun, as_value
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.models import reports
from airflow_provider_rayxla.tracking import limits, logged
from airflow_provider_rayxla.tracking.client import Client

# The tags that say which run of the store this is, and which chunk of its history was sent last.
_RUN_TAG, _SENT_TAG = "rayxla.run", "rayxla.sent"
_CHUNKS_AT_ONCE = 64


def _tags_for(tracked: TrackedRun, run: Run) -> dict[str, object]:
    task, url = tracked.task, tracked.task_url
    names = ("dag_id", "task_id", "run_id", "map_index", "try_number", "logical_date")
    return {
        **{f"airflow.{name}": getattr(task, name) for name in names},
        "airflow.task_url": url,
        "rayxla.run_uri": run.uri,
        "mlflow.source.type": "JOB",
        "mlflow.source.name": url or task.dag_id,
        "mlflow.source.git.commit": task.bundle_version,
    }


def _experiment_id(client: Client, name: str) -> str:
    if not (found := client.get("experiments/get-by-name", experiment_name=name)):
        client.post("experiments/create", name=name)
        found = client.get("experiments/get-by-name", experiment_name=name)
    if found["experiment"].get("lifecycle_stage") == "deleted":
        raise MlflowError(
            f"The experiment {name!r} was deleted in MLflow. Restore it, or name another as `experiment` in the "
            "connection's extra."
        )
    return str(found["experiment"]["experiment_id"])


def _find_or_create(client: Client, run: Run, tracked: TrackedRun) -> Json:
    """A run is looked for by its tag before one is made, since the reply to an earlier request may have been lost."""
    known = run.mlflow_run_id()
    if (
        known
        and (found := client.get("runs/get", run_id=known))
        and found["run"]["info"]["lifecycle_stage"] == "active"
    ):
        return dict(found["run"])
    task, experiment = tracked.task, _experiment_id(client, client.server.experiment or tracked.task.dag_id)
    query = {"experiment_ids": [experiment], "filter": f"tags.`{_RUN_TAG}` = '{run.name}'"}
    if earlier := next(client.search("runs/search", "runs", **query), None):
        return earlier
    # The description is set only here, since people edit it.
    note = tracked.task_url and f"Trained by [this task in Airflow](<{tracked.task_url}>)."
    created = client.post(
        "runs/create",
        experiment_id=experiment,
        run_name=f"{task.task_id}{f'[{task.map_index}]' if task.map_index >= 0 else ''} {task.run_id}"[:250],
        start_time=int(tracked.started_at * 1000),
        tags=limits.as_pairs(limits.fitting({_RUN_TAG: run.name, "mlflow.note.content": note})),
    )
    return dict(created["run"])


class MlflowRun:
    """The MLflow run of `run`, as it was when this was made. It is created if there is none."""

    def __init__(self, client: Client, run: Run, tracked: TrackedRun) -> None:
        self.client, self.run, self.tracked = client, run, tracked
        found = _find_or_create(client, run, tracked)
        self.info, self.id = found["info"], str(found["info"]["run_id"])
        data = found.get("data", {})
        self._latest = {metric["key"]: metric for metric in data.get("metrics", [])}
        self._params, self._tags = ({e["key"]: e.get("value", "") for e in data.get(k, [])} for k in ("params", "tags"))
        self._has_dataset = bool(found.get("inputs", {}).get("dataset_inputs"))

    @property
    def url(self) -> str:
        return self.client.server.page(f"experiments/{self.info['experiment_id']}/runs/{self.id}")

    def _log(self, metrics: Sequence[Point], params: Mapping[str, object], tags: Mapping[str, object]) -> None:
        """Send what MLflow lacks. It cannot change a parameter, so a retry's new value becomes a tag."""
        params = limits.fitting(params)
        changed = {f"changed.{key}": value for key, value in params.items() if self._params.get(key, value) != value}
        new_tags = {k: value for k, value in limits.fitting({**changed, **tags}).items() if self._tags.get(k) != value}
        new_params = {key: value for key, value in params.items() if key not in self._params}
        for batch in limits.batches(metrics, new_params, new_tags):
            self.client.post("runs/log-batch", run_id=self.id, **batch)
        self._latest |= {point.key: vars(point) for point in metrics}
        self._params, self._tags = self._params | new_params, self._tags | new_tags

    def catch_up(self) -> None:
        """Send all that the store has. The end is sent last, so a run that has ended in MLflow lacks nothing."""
        tracked, ended_at = self.tracked, int((self.tracked.ended_at or 0) * 1000)
        if tracked.status == self.info["status"] != RUNNING and int(self.info.get("end_time", 0)) == ended_at:
            return
        self._log([], tracked.arguments, _tags_for(tracked, self.run))
        self._send_dataset()
        self._send_history()
        calls = list(logged.calls_of(self.run))
        self._log(
            logged.unsent((point for call in calls for point in call.metrics), self._latest),
            {key: value for call in calls for key, value in call.params.items()},
            {key: value for call in calls for key, value in call.tags.items()},
        )
        refusals = self._send_files() if tracked.status != RUNNING else []
        if tracked.status != self.info["status"] or ended_at:
            self.client.post("runs/update", run_id=self.id, status=tracked.status, end_time=ended_at or None)
        if refusals:
            raise MlflowError(f"{len(refusals)} file(s) stay in {self.run.mlflow_uri}/{FILES}. {refusals[0].message}")

    def _send_dataset(self) -> None:
        if (uri := self.tracked.dataset_uri) and not self._has_dataset:
            checksum = uri.rpartition("/")[2].removesuffix(".json")
            source = {"source_type": "rayxla", "source": json.dumps({"uri": uri})}
            dataset = {"name": self.tracked.task.dag_id, "digest": checksum[:32], **source}
            context = limits.as_pairs({"mlflow.data.context": "training"})
            self.client.post("runs/log-inputs", run_id=self.id, datasets=[{"dataset": dataset, "tags": context}])

    def _send_history(self) -> None:
        chunks = logged.history_after(self.run, self._tags.get(_SENT_TAG, ""))
        for start in range(0, len(chunks), _CHUNKS_AT_ONCE):
            some = chunks[start : start + _CHUNKS_AT_ONCE]
            points = in_parallel(lambda chunk: list(logged.points_in(self.run, chunk)), some)
            unsent = logged.unsent((point for own in points for point in own), self._latest)
            self._log(unsent, {}, {_SENT_TAG: some[-1].uri.rpartition("/")[2]})

    def _send_files(self) -> list[MlflowError]:
        """A file that the server will never take, such as a large one, must not keep the run from ending."""
        storage, folder, refusals = self.run.store.storage, f"{self.run.mlflow_uri}/{FILES}/", []
        for entry in storage.list(folder):
            with tempfile.TemporaryDirectory(prefix="rayxla-") as scratch:
                storage.download(entry.uri, file := Path(scratch, "file"))
                try:
                    self.client.upload(self.info, file, entry.uri.removeprefix(folder))
                except MlflowError as error:
                    refusals.append(error)
                    # This raises if the whole server is down.
                    self.client.get("runs/get", run_id=self.id)
        return refusals

    def add_evaluation(self, checkpoint: Checkpoint, scored: Json) -> None:
        """`scored` has an evaluation's `dataset_uri`, `split`, `metrics` and `report_uri`."""
        split, metrics, report_uri = scored["split"], scored["metrics"], scored["report_uri"]
        what = {"checkpoint_uri": checkpoint.uri, "dataset_uri": scored["dataset_uri"], "split": split}
        key = digest([what, metrics])[:12]
        if (tag := f"rayxla.evaluation.{key}") in self._tags:
            return
        file_name = f"evaluations/{limits.key_for(split)}-{key}.json"
        if report_uri and checkpoint.storage.stat(report_uri):
            report = reports.read(checkpoint.storage, report_uri)
            summaries = {"overall": to_json(report.overall), "slices": list(map(to_json, report.slices))}
            with tempfile.TemporaryDirectory(prefix="rayxla-") as scratch:
                (file := Path(scratch, "report.json")).write_text(json.dumps({**what, **summaries}, indent=2))
                self.client.upload(self.info, file, file_name)
        step = checkpoint.own_record().step
        self._log([self._score(split, name, value, step) for name, value in metrics.items()], {}, {tag: file_name})

    def _score(self, split: str, name: str, value: float | None, step: int) -> Point:
        """The first score on the test split has the metric's own name. Others form a series under their split's."""
        is_first = split == "test" and limits.key_for(name) not in self._latest
        key = limits.key_for(name if is_first else f"{split}/{name}")
        step = max(step, int(self._latest[key].get("step", 0)) + 1) if key in self._latest else step
        return Point(key, as_value(value), step, int(time.time() * 1000))
