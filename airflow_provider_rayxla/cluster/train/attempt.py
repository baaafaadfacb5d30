"""One start of a run's workers: where it begins, what it publishes, and its result."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from airflow_provider_rayxla import __version__
from airflow_provider_rayxla.checkpoints import runs
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.checkpoint_publisher import Publisher
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.checkpoints.shard_uploads import ShardUploads
from airflow_provider_rayxla.cluster.runtime.failures import is_peer_gone
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.train import starting_point, user_checkpoints
from airflow_provider_rayxla.cluster.train.history import History
from airflow_provider_rayxla.cluster.train.job import Payload
from airflow_provider_rayxla.devices.versions import imported, installed
from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata, Mixing, Saved
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, JobStoppedError, did_you_mean
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.models import directions
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import building

_SHOWN_CHECKPOINTS = 20


class Attempt:
    """On every rank. Rank 0 alone has a `history`, and a `publisher` too unless checkpoints are sharded."""

    def __init__(self, link: Link, payload: Payload) -> None:
        self.link, self.payload, self.spec = link, payload, payload.spec
        self.store = Store(Storage(), payload.root)
        self.run = Run(self.store, self.spec.run_uri)
        self.dataset = Dataset.open(self.store.storage, self.spec.dataset_uri) if self.spec.dataset_uri else None
        self.publisher: Publisher | None = None
        # What each checkpoint holds beside Lightning's entries and those for a resume.
        self.extras: Json = {}
        self.mixing: Mixing | None = None
        self.number = control.broadcast("claiming the run", self._claim() if link.rank == 0 else 0)
        self.start, files = starting_point.agree(self.run, self.spec, payload.job.job_id, link.say)
        # Until they are loaded.
        self.fetched_shards: object = files
        if self.start.own and self.start.metadata and self.start.metadata.code_uri != payload.job.code_uri:
            link.say("WARNING: The code in working_dir changed since the checkpoint. Resuming with the new code.")
        earlier = self.start.metadata if self.start.own else None
        if earlier and self.spec.monitor and self.spec.monitor == earlier.monitor and not self.spec.metric_mode:
            # The run has scores already, which must be ranked before the model logs the metric again.
            self.spec = replace(self.spec, metric_mode=directions.by_name(self.spec.monitor) or earlier.metric_mode)
        self.history = History(self.run, self.number) if link.rank == 0 else None
        link.tick()

    def _claim(self) -> int:
        job = self.payload.job
        # A job that was replaced may still restart its workers. It must not take the run back from its successor.
        if reason := JobFiles(self.store, job.job_id).stop_reason():
            raise JobStoppedError(f"Job {job.job_id} was stopped: {reason}.")
        return self.run.claim_attempt(job.job_id)

    def begin_publishing(self, trainer: Trainer, before: Any, after: Any) -> None:
        """Once the Trainer has all its callbacks. `before()` and `after(step)` are called around each upload."""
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
        ledger = starting_point.ledger_for(self.store.storage, self.start, self.spec.monitor) if first else []
        provenance = self._provenance(str(trainer.precision))
        self.publisher = Publisher(
            self.run, self.number, self.spec, provenance, ledger, before, published, self._fail, uploads
        )
        self._show(ledger)
        self.link.update(versions=imported())

    def _fail(self, error: BaseException) -> None:
        # A lost worker is for Ray to report. The training thread raises this when it next saves.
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
        """A monitor that is taken from a ModelCheckpoint is for that callback to complain about."""
        records = (Checkpoint.open(self.store.storage, saved.uri).own_record() for saved in ledger)
        monitor, logged = self.payload.spec.monitor, {name for record in records for name in record.metrics}
        if monitor and monitor not in logged:
            raise ConfigurationError(
                f"monitor is {monitor!r}, but no checkpoint has that metric, so none is the best. They have "
                f"{sorted(logged)}.{did_you_mean(monitor, logged)} If training ends before a validation, as max_steps "
                "may make it, set val_check_interval in trainer_kwargs. Or leave monitor out to get the last one."
            )

    def result(self, step: int, resumed_from: int | None) -> TrainResult | None:
        """Waits for the last checkpoint to reach the store."""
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
