"""A training run: the attempts at it, their checkpoints, and which of those to keep."""

import secrets
from collections.abc import Iterator, Sequence

from airflow_provider_rayxla.checkpoints.checkpoint import METADATA_SUFFIX, SHARDED_SUFFIX, Checkpoint, shard_uri
from airflow_provider_rayxla.checkpoints.pins import run_pin_uri
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata, Saved
from airflow_provider_rayxla.protocol.codec import Json, digest, from_json, to_json
from airflow_provider_rayxla.protocol.errors import FormatError, JobStoppedError
from airflow_provider_rayxla.protocol.tracking import TrackedRun
from airflow_provider_rayxla.protocol.train import TrainResult, TrainSpec
from airflow_provider_rayxla.store.datasets.cache import read_entry
from airflow_provider_rayxla.store.root import Store


def best(ledger: Sequence[Saved], mode: str | None) -> Saved:
    """The checkpoint with the best score, the earliest if several tie. If none has a score, the last one."""
    sign = -1 if mode == "max" else 1
    scored = [saved for saved in ledger if saved.score is not None]
    return min(scored, key=lambda saved: sign * (saved.score or 0)) if scored else ledger[-1]


def to_keep(ledger: Sequence[Saved], keep: int, mode: str | None) -> list[Saved]:
    """The latest `keep` checkpoints. The latest two, the best one and the latest at an epoch's end are always kept."""
    ends = [saved for saved in ledger if saved.epoch_end]
    kept = {*ledger[-max(keep, 2) :], best(ledger, mode), *ends[-1:]}
    return [saved for saved in ledger if saved in kept]


def definition_of(spec: TrainSpec) -> dict[str, str]:
    """A checksum for each setting that defines a run, under a readable name. A run resumes only if none changed."""
    model, trainer = spec.model, spec.trainer_kwargs
    precision = str(trainer.get("precision") or 32)
    parts = {
        "the model": model.model,
        "the script's arguments": model.script,
        "the model's arguments": [model.model_kwargs, model.object_args],
        "the data": [
            spec.dataset_uri,
            spec.shuffle,
            trainer.get("limit_train_batches"),
            trainer.get("overfit_batches"),
            *([spec.sample_weight] if spec.sample_weight else []),
        ],
        "collate": [model.collate, model.collate_kwargs],
        "the datamodule": [model.datamodule, model.datamodule_kwargs],
        "the starting checkpoint": [spec.warm_start, spec.resume_from, spec.start_etag],
        "the batch size": spec.global_batch_size,
        "accumulation": str(trainer.get("accumulate_grad_batches", 1)),
        "gradient clipping": [trainer.get("gradient_clip_val"), trainer.get("gradient_clip_algorithm")],
        "the precision": {"32": "32-true", "bf16": "bf16-mixed"}.get(precision, precision),
        "the seed": spec.seed,
    }
    return {name: digest(value) for name, value in parts.items()}


def why_start_clean(old: Json, new: Json) -> str | None:
    changed = [name for name in new if old.get(name, new[name]) != new[name]]
    return f"{', '.join(changed)} changed" if changed else None


class FinishedRuns:
    """Results of finished runs, by a key over their data, code and arguments."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def add(self, key: str, result: TrainResult) -> None:
        self.store.write(self.store.uri("index", "runs", f"{key}.json"), "finished", to_json(result))

    def find(self, key: str) -> TrainResult | None:
        body = read_entry(self.store, self.store.uri("index", "runs", f"{key}.json"), "finished")
        if body is None:
            return None
        result = from_json(TrainResult, body)
        self.store.mark_used(result.run_uri)
        found = (Checkpoint.find(self.store.storage, u) for u in (result.checkpoint_uri, result.last_checkpoint_uri))
        return result if all(checkpoint and checkpoint.record for checkpoint in found) else None


class Run:
    """The folder `runs/<name>/`. Each start of the workers is an attempt, whose number is in its files' names."""

    def __init__(self, store: Store, uri: str) -> None:
        self.store, self.uri = store, uri
        self.name = uri.rpartition("/")[2]
        self.artifacts_uri, self.mlflow_uri = f"{uri}/artifacts", f"{uri}/mlflow"

    def _claim_uri(self, attempt: int) -> str:
        return f"{self.uri}/attempts/{attempt:04d}.json"

    def claim_attempt(self, job_id: str) -> int:
        attempt = sum(1 for _ in self.store.storage.list(f"{self.uri}/attempts/")) + 1
        while not self.store.create(
            self._claim_uri(attempt), "attempt", {"job_id": job_id, "id": secrets.token_hex(8)}
        ):
            attempt += 1
        return attempt

    def check_current(self, attempt: int) -> None:
        if self.store.storage.stat(self._claim_uri(attempt + 1)):
            raise JobStoppedError(f"A later attempt has taken over the run {self.uri}.")

    def checkpoint_uri(self, attempt: int, number: int, step: int, *, sharded: bool = False) -> str:
        return f"{self.uri}/checkpoints/{attempt:04d}-{number:06d}-step-{step}{SHARDED_SUFFIX if sharded else '.ckpt'}"

    def history_uri(self, attempt: int, number: int) -> str:
        return f"{self.uri}/history/{attempt:04d}-{number:06d}.json"

    def checkpoints(self) -> Iterator[Checkpoint | str]:
        """Newest first. Where the metadata is damaged, the URI alone stands in for the checkpoint."""
        uris = [entry.uri for entry in self.store.storage.list(f"{self.uri}/checkpoints/")]
        for uri in sorted((uri for uri in uris if uri.endswith(METADATA_SUFFIX)), reverse=True):
            file = uri.removesuffix(METADATA_SUFFIX)
            try:
                if metadata := self.store.read(uri, "checkpoint"):
                    yield Checkpoint(self.store.storage, file, from_json(CheckpointMetadata, metadata))
            except FormatError:
                yield file

    def remove(self, saved: Sequence[Saved]) -> None:
        storage = self.store.storage
        unpinned = [item.uri for item in saved if not storage.stat(run_pin_uri(item.uri))]
        storage.delete([uri for file in unpinned for uri in (file + METADATA_SUFFIX, file)])
        for file in unpinned:
            if file.endswith(SHARDED_SUFFIX):
                storage.delete([entry.uri for entry in storage.list(shard_uri(file, ""))])

    def curves(self) -> Json | None:
        """The downsampled `curves` and their `marks`, as the latest attempt wrote them."""
        return read_entry(self.store, f"{self.uri}/curves.json", "curves")

    def write_curves(self, view: Json) -> None:
        self.store.write(f"{self.uri}/curves.json", "curves", view)

    def tracked(self) -> TrackedRun | None:
        body = self.store.read(f"{self.mlflow_uri}/run.json", "tracked-run")
        return from_json(TrackedRun, body) if body else None

    def write_tracked(self, tracked: TrackedRun) -> None:
        self.store.write(f"{self.mlflow_uri}/run.json", "tracked-run", to_json(tracked))

    def mlflow_run_id(self) -> str | None:
        return (self.store.read(f"{self.mlflow_uri}/id.json", "tracked-id") or {}).get("run_id")

    def write_mlflow_run_id(self, run_id: str) -> None:
        self.store.write(f"{self.mlflow_uri}/id.json", "tracked-id", {"run_id": run_id})

    def history(self) -> Iterator[Json]:
        """Every value, in chunks, oldest first. A chunk has its attempt's `start_step`, and `series` by name."""
        for uri in sorted(entry.uri for entry in self.store.storage.list(f"{self.uri}/history/")):
            if chunk := self.store.read(uri, "history"):
                yield chunk
