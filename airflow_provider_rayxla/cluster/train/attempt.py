"""One start of a run's workers: where it begins, what it publishes, and its result.

An attempt begins at the run's own latest checkpoint. If there is none, it begins at `resume_from`, or with the weights
of `warm_start`, or with the model's initial weights.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from lightning.pytorch import Trainer

from airflow_provider_rayxla import __version__
from airflow_provider_rayxla.checkpoints import runs
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.publishing import Publisher, ShardUploads
from airflow_provider_rayxla.checkpoints.restoring import load_weights, local_copy
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.checkpoints.shard_reading import ShardFiles
from airflow_provider_rayxla.cluster.runtime.failures import is_peer_gone
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.train import user_checkpoints
from airflow_provider_rayxla.cluster.train.history import History
from airflow_provider_rayxla.cluster.train.payload import Payload
from airflow_provider_rayxla.devices.versions import imported, installed
from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata, Mixing, Saved
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import (
    ConfigurationError,
    DamagedCheckpointError,
    JobStoppedError,
    did_you_mean,
)
from airflow_provider_rayxla.protocol.proof import Dependencies
from airflow_provider_rayxla.protocol.train import TrainResult, TrainSpec
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.models import directions
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.upstream.lightning import user_objects
from airflow_provider_rayxla.usercode import building, dependencies

_SHOWN_CHECKPOINTS = 20


Say = Callable[[str], None]


@dataclass(frozen=True)
class Start:
    """The checkpoint that an attempt resumes from, if any.

    `own` says that it is one of this run's, and `ledger` then lists the checkpoints that the run had kept by then.
    """

    uri: str | None = None
    metadata: CheckpointMetadata | None = None
    own: bool = False
    ledger: list[Saved] = field(default_factory=list)


class Attempt:
    """Every rank has one. Only rank 0 has a `history`, and only it has a `publisher` unless checkpoints are sharded."""

    def __init__(self, link: Link, payload: Payload) -> None:
        self.link, self.payload, self.spec = link, payload, payload.spec
        self.store = Store(Storage(), payload.root)
        self.run = Run(self.store, self.spec.run_uri)
        self.dataset = Dataset.open(self.store.storage, self.spec.dataset_uri) if self.spec.dataset_uri else None
        self.publisher: Publisher | None = None
        # Further entries for each checkpoint, beside Lightning's and those that a resume needs.
        self.extras: Json = {}
        self.mixing: Mixing | None = None
        self.number = control.broadcast("claiming the run", self._claim() if link.rank == 0 else 0)
        self.start, files = _agree_on_start(self.run, self.spec, payload.job.job_id, link.say)
        # This reference keeps the downloaded shards on the disk. It is dropped once they have been loaded.
        self.fetched_shards: object = files
        if self.start.own and self.start.metadata and self.start.metadata.code_uri != payload.job.code_uri:
            link.say("WARNING: The code in working_dir changed since the checkpoint. Resuming with the new code.")
        earlier = self.start.metadata if self.start.own else None
        if earlier and self.spec.monitor and self.spec.monitor == earlier.monitor and not self.spec.metric_mode:
            # The run has scores already, which must be ranked before the model logs the metric again.
            self.spec = replace(self.spec, metric_mode=directions.by_name(self.spec.monitor) or earlier.metric_mode)
        self.history = History(self.run, self.number) if link.rank == 0 else None
        link.tick()

    @property
    def runs_code_of_start(self) -> bool:
        """Whether the checkpoint to resume from is this run's, or was written in this store by the same code."""
        record = self.start.metadata
        is_here = (self.start.uri or "").startswith(self.store.uri("runs", ""))
        same = record and (record.code_uri, record.model) == (self.payload.job.code_uri, self.spec.model.model)
        return self.start.own or bool(is_here and same)

    def _claim(self) -> int:
        job = self.payload.job
        # A job that was replaced may still restart its workers. It must not take the run back from its successor.
        if reason := JobFiles(self.store, job.job_id).stop_reason():
            raise JobStoppedError(f"Job {job.job_id} was stopped: {reason}.")
        return self.run.claim_attempt(job.job_id)

    def prepare_warm_start(self, trainer: Trainer) -> None:
        """Have `trainer` load the weights of `warm_start` when it sets up, unless there is a checkpoint to resume."""
        if self.spec.warm_start and not self.start.uri:
            checkpoint, job_id = Checkpoint.open(self.store.storage, self.spec.warm_start), self.payload.job.job_id
            load = partial(load_weights, trainer.strategy, checkpoint, job_id, self.link.say, grows=self.spec.grows)
            user_objects.when_weights_load(trainer, load)

    def dependencies(self, workspace: Path, modules: Iterable[str]) -> Dependencies:
        """The packages and variables that the user's code has used so far."""
        model = self.spec.model
        named = (one.partition(":")[0] for one in (model.collate, model.datamodule) if one)
        script = [workspace / model.script[0]] if model.script else []
        return dependencies.of_folder(
            workspace, [*modules, *named, *self.payload.job.imports], self.spec.variables, script
        )

    def begin_publishing(
        self, trainer: Trainer, workspace: Path, before: Callable[[], None], after: Callable[[float], None]
    ) -> None:
        """Start the background uploads. Call this once the Trainer has all its callbacks.

        `before()` is called before each upload, and `after(step)` after it.
        """
        if self.spec.monitor is None and (found := user_checkpoints.monitored(trainer)):
            self.spec = replace(self.spec, monitor=found[0], metric_mode=found[1])
            self.link.say(f"The best checkpoint is the one with the {found[1]} {found[0]}, as ModelCheckpoint says.")
            self.link.update(monitor=found[0])
        sharded = self.spec.checkpoint_format == "sharded"
        uploads = ShardUploads(self.run, self.number) if sharded else None
        if self.link.rank != 0 and not sharded:
            return

        def published(ledger: list[Saved]) -> None:
            after(ledger[-1].step)
            self._show(ledger)

        first = self.link.rank == 0
        ledger = _ledger_for(self.store.storage, self.start, self.spec.monitor) if first else []
        known = self._provenance(str(trainer.precision))
        layers = {type(layer).__module__ for layer in trainer.lightning_module.modules()}
        # The upload's thread asks for it, so that finding the packages does not hold up the first step.
        provenance = cache(lambda: replace(known, dependencies=self.dependencies(workspace, layers)))
        self.publisher = Publisher(
            self.run, self.number, self.spec, provenance, ledger, before, published, self._fail, uploads
        )
        self._show(ledger)
        self.link.update(versions=imported())

    def _fail(self, error: BaseException) -> None:
        # Ray reports a lost worker itself. The training thread raises this error when it next saves.
        if not is_peer_gone(error):
            self.link.fail(building.as_typed(error, " while saving a checkpoint"))

    def _show(self, ledger: list[Saved]) -> None:
        if ledger:
            best = runs.best(ledger, self.spec.metric_mode)
            shown = [saved for saved in ledger if saved == best or saved in ledger[-_SHOWN_CHECKPOINTS:]]
            self.link.tick()
            self.link.update(checkpoint_uri=best.uri, checkpoints=shown)

    def _provenance(self, precision: str) -> CheckpointMetadata:
        spec, job, dataset = self.spec, self.payload.job, self.dataset
        packages = installed(("torch", "lightning", "torch-xla", "torchmetrics", "numpy"))
        return CheckpointMetadata(
            **vars(spec.model),
            run_uri=spec.run_uri,
            dataset_uri=spec.dataset_uri,
            global_batch_size=spec.global_batch_size,
            seed=spec.seed,
            # Evaluation and prediction take the precision from here, and a script chooses its own.
            trainer_kwargs={**spec.trainer_kwargs, "precision": precision}
            if spec.model.script
            else spec.trainer_kwargs,
            monitor=spec.monitor,
            metric_mode=spec.metric_mode,
            warm_start=spec.warm_start,
            resume_from=spec.resume_from,
            job_id=job.job_id,
            code_uri=job.code_uri,
            imports=job.imports,
            runtime_env=job.runtime_env,
            state_uri=dataset.state_uri if dataset else None,
            recipe=spec.recipe,
            contract=dataset.record.contract if dataset else None,
            source_version=dataset.source_version if dataset else None,
            sample_weight=spec.sample_weight,
            mixing=self.mixing,
            training_rows_uri=spec.training_rows_uri,
            workers=spec.shape,
            versions={**packages, "airflow-provider-rayxla": __version__},
            airflow=job.task,
        )

    def _check_monitored(self, ledger: list[Saved]) -> None:
        """Fail if no checkpoint has the task's `monitor`. A ModelCheckpoint checks its own monitor itself."""
        records = (Checkpoint.open(self.store.storage, saved.uri).own_record() for saved in ledger)
        monitor, logged = self.payload.spec.monitor, {name for record in records for name in record.metrics}
        if monitor and monitor not in logged:
            raise ConfigurationError(
                f"monitor is {monitor!r}, but no checkpoint has that metric, so none is the best. They have "
                f"{sorted(logged)}.{did_you_mean(monitor, logged)} If training ends before a validation, as max_steps "
                "may make it, set val_check_interval in trainer_kwargs. Or leave monitor out to get the last one."
            )

    def result(self, step: int, resumed_from: int | None) -> TrainResult | None:
        """Wait for the last checkpoint to reach the store. Rank 0 returns the result, and the other ranks None."""
        if self.publisher:
            self.publisher.close()
        if self.publisher is None or self.history is None:
            return None
        self.history.close()
        ledger = self.publisher.ledger
        if not ledger:
            raise ConfigurationError(
                f"Training took no step from step {step}, so there is no checkpoint. "
                "max_epochs and max_steps count from the start of a resumed run, and the loader must not be empty."
            )
        best = runs.best(ledger, self.spec.metric_mode)
        if self.spec.monitor and best.score is None:
            self._check_monitored(ledger)
            self.link.say(f"WARNING: No checkpoint has a finite {self.spec.monitor}, so the last one is returned.")
        return TrainResult(
            checkpoint_uri=best.uri,
            last_checkpoint_uri=ledger[-1].uri,
            metrics=Checkpoint.open(self.store.storage, best.uri).own_record().metrics,
            epoch=best.epoch,
            step=best.step,
            resumed_from_step=resumed_from,
            run_uri=self.run.uri,
            dataset_uri=self.spec.dataset_uri,
            artifacts_uri=self.run.artifacts_uri,
        )


def _agree_on_start(run: Run, spec: TrainSpec, job_id: str, say: Say) -> tuple[Start, ShardFiles]:
    """Rank 0 chooses a checkpoint, and every rank downloads and checks its share of the shards.

    If a shard is damaged, they choose again. The shards stay on the disk while the returned `ShardFiles` is alive.
    """
    place, damaged = process.current(), set[str]()
    while True:
        start = _choose_start(run, spec, job_id, say, damaged) if place.rank == 0 else Start()
        start = control.broadcast("choosing where to start", start)
        files = ShardFiles(run.store.storage, start.uri or "", start.metadata.shards if start.metadata else {})
        problem = None
        try:
            for name in files.checksums:
                if int(name.partition("-")[0]) % place.world_size == place.rank:
                    files.path(name)
        except DamagedCheckpointError as error:
            problem = str(error)
        if not (problem := next(filter(None, control.gather("checking the shards", problem)), None)):
            return start, files
        if not start.own:
            raise DamagedCheckpointError(problem)
        say(f"WARNING: {problem} Falling back to the checkpoint before it.")
        damaged.add(files.uri)
        if place.rank == 0:
            node_cache.release(local_copy(Checkpoint(run.store.storage, files.uri, start.metadata), job_id).parent)


def _choose_start(run: Run, spec: TrainSpec, job_id: str, say: Say, damaged: set[str]) -> Start:
    storage, resume_from = run.store.storage, spec.resume_from
    for checkpoint in run.checkpoints():
        if (checkpoint if isinstance(checkpoint, str) else checkpoint.uri) in damaged:
            continue
        try:
            if isinstance(checkpoint, str):
                raise DamagedCheckpointError(f"The metadata of {checkpoint} is damaged.")
            metadata = checkpoint.own_record()
            if not metadata.resumable:
                # A checkpoint at an epoch's end that cannot be resumed was taken after `fit`. That needs no message,
                # because the end of `fit` simply runs again.
                if not metadata.epoch_end:
                    say(f"Skipping the checkpoint of step {metadata.step}: this loader resumes only at an epoch's end.")
                continue
            local_copy(checkpoint, job_id)
        except DamagedCheckpointError as error:
            say(f"WARNING: {error} Falling back to the checkpoint before it.")
            damaged.add(checkpoint if isinstance(checkpoint, str) else checkpoint.uri)
            continue
        present = [saved for saved in metadata.ledger if saved.uri not in damaged and storage.stat(saved.uri)]
        return Start(checkpoint.uri, metadata, True, present)
    return Start(resume_from, Checkpoint.open(storage, resume_from).record) if resume_from else Start()


def _ledger_for(storage: Storage, start: Start, monitor: str | None) -> list[Saved]:
    """The run's checkpoints, scored by this attempt's `monitor`, which may differ from the earlier attempt's."""
    if start.metadata is None or start.metadata.monitor == monitor:
        return start.ledger
    metrics = (Checkpoint.open(storage, saved.uri).metadata.get("metrics", {}) for saved in start.ledger)
    return [replace(saved, score=own.get(monitor)) for saved, own in zip(start.ledger, metrics, strict=True)]
