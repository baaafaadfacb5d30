"""What each training worker does."""

from functools import partial
from typing import Any

import lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from airflow_provider_rayxla import __version__
from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed, TrainingFeed
from airflow_provider_rayxla.cluster.runtime import object_store
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.train import snapshots, starting_point
from airflow_provider_rayxla.cluster.train.checkpoint_callback import Saving
from airflow_provider_rayxla.cluster.train.checkpoint_publisher import Publisher
from airflow_provider_rayxla.cluster.train.history import History, HistoryLogger
from airflow_provider_rayxla.cluster.train.job import Payload
from airflow_provider_rayxla.cluster.train.progress_callback import Reporting
from airflow_provider_rayxla.cluster.train.resume_callback import Resuming
from airflow_provider_rayxla.cluster.trainer import builders, internals
from airflow_provider_rayxla.cluster.trainer.metric_weights import EveryRowOnce, evaluation_feed
from airflow_provider_rayxla.devices.versions import installed
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata, Saved
from airflow_provider_rayxla.protocol.errors import ConfigurationError, JobStoppedError
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.models import runs
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint
from airflow_provider_rayxla.store.models.runs import Run
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.batching import Batching, make_collate
from airflow_provider_rayxla.xla import control, process

_SHOWN_CHECKPOINTS = 20


class Training:
    """One attempt at a run, on one rank. Rank 0 decides where to start, and alone writes to the store."""

    def __init__(self, link: Link, payload: Payload) -> None:
        self.link, self.payload, self.spec = link, payload, payload.spec
        self.store = Store(Storage(), payload.root)
        self.run = Run(self.store, self.spec.run_uri)
        self.dataset = Dataset.open(self.store.storage, self.spec.dataset_uri) if self.spec.dataset_uri else None
        self.history: History | None = None
        self.publisher: Publisher | None = None

    def train(self) -> TrainResult | None:
        spec = self.spec
        lightning.seed_everything(spec.seed, workers=True, verbose=False)
        model = builders.build_model(spec.model, self.payload.objects)
        datamodule = builders.build_datamodule(spec.model, self.dataset)
        for owner in filter(None, (model, datamodule)):
            snapshots.check_hyperparameters(owner)
        training, validation = self._feeds(model) if datamodule is None else (None, None)
        start = control.broadcast(
            "choosing where to start", self._begin() if self.link.rank == 0 else starting_point.Start()
        )
        self.link.tick()

        reporting = Reporting(self.link, self.history, self.payload.started_at, spec.global_batch_size)
        callbacks = [
            EveryRowOnce(validation.rows_in if validation else None),
            reporting,
            Saving(spec, self.publisher, reporting),
            Resuming(spec.seed, self.link.say),
        ]
        logger = HistoryLogger(self.history, lambda: trainer.global_step)
        trainer: Trainer = builders.build_trainer(spec.trainer_kwargs, spec.shape.strategy, callbacks, [logger])
        if training is not None:
            training.position = partial(internals.position, trainer)
        fit = partial(trainer.fit, model, training, validation, datamodule)
        if start.uri:
            return self._finish(trainer, reporting, self._resume(trainer, fit, start))
        self._start_fresh(trainer, model, fit)
        return self._finish(trainer, reporting, None)

    def _feeds(self, model: LightningModule) -> tuple[TrainingFeed | None, EvaluationFeed | None]:
        spec, dataset = self.spec, self.dataset
        if dataset is None or spec.global_batch_size is None:
            return None, None
        batching = Batching(spec.seed, self.link.rank, make_collate(spec.model))
        training = TrainingFeed(dataset, "train", spec.global_batch_size, process.current().world_size, batching)
        training.shuffle = spec.shuffle
        self.link.say(
            f"Training on {training.rows:,} rows in {len(training):,} batches of {spec.global_batch_size} per epoch. "
            f"The incomplete last batch of {training.rows % spec.global_batch_size} rows is dropped."
        )
        validates = "val" in dataset.splits and dataset.rows("val") and is_overridden("validation_step", model)
        return training, evaluation_feed(dataset, "val", spec.global_batch_size, batching) if validates else None

    def _begin(self) -> starting_point.Start:
        job = self.payload.job
        # A job that was replaced may still restart its workers. It must not take the run back from its successor.
        if reason := JobFiles(self.store, job.job_id).stop_reason():
            raise JobStoppedError(f"Job {job.job_id} was stopped: {reason}.")
        attempt = self.run.claim_attempt(job.job_id)
        start = starting_point.choose(self.run, self.spec, job.job_id, self.link.say)
        if start.own and start.metadata and start.metadata.code_uri != job.code_uri:
            self.link.say("WARNING: The code in working_dir changed since the checkpoint. Resuming with the new code.")
        self.history = History(self.run, attempt)
        self.publisher = Publisher(
            self.run, attempt, self.spec, self._provenance(), start.ledger, self._show_checkpoints, self._fail
        )
        self._show_checkpoints(start.ledger)
        return start

    def _fail(self, error: BaseException) -> None:
        self.link.fail(building.as_typed(error, " while saving a checkpoint"))

    def _show_checkpoints(self, ledger: list[Saved]) -> None:
        if ledger:
            best = runs.best(ledger, self.spec.metric_mode)
            shown = [saved for saved in ledger if saved == best or saved in ledger[-_SHOWN_CHECKPOINTS:]]
            self.link.tick()
            self.link.update(checkpoint_uri=best.uri, checkpoints=shown)

    def _provenance(self) -> CheckpointMetadata:
        spec, job, dataset = self.spec, self.payload.job, self.dataset
        packages = installed(("torch", "lightning", "torch-xla", "torchmetrics", "numpy"))
        return CheckpointMetadata(
            **vars(spec.model),
            run_uri=spec.run_uri,
            dataset_uri=spec.dataset_uri,
            global_batch_size=spec.global_batch_size,
            seed=spec.seed,
            trainer_kwargs=spec.trainer_kwargs,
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
            workers=spec.shape,
            versions={**packages, "airflow-provider-rayxla": __version__},
            airflow=job.task,
        )

    def _start_fresh(self, trainer: Trainer, model: LightningModule, fit: Any) -> None:
        if uri := self.spec.warm_start:
            weights = object_store.get(self.payload.warm_weights)
            builders.before_placement(trainer, partial(starting_point.warm_start, model, weights, uri, self.link.say))
        fit()

    def _resume(self, trainer: Trainer, fit: Any, start: starting_point.Start) -> int | None:
        assert start.uri is not None
        path = starting_point.local_copy(
            Checkpoint(self.store.storage, start.uri, start.metadata), self.payload.job.job_id
        )
        step = start.metadata.step if start.metadata else None
        try:
            self.link.say(f"Resuming from {'' if step is None else f'step {step}, '}{start.uri}")
            reader = trainer.strategy.checkpoint_io = starting_point.SafeCheckpointIO(start.uri)
            # A run that early stopping had ended only needs its result reported.
            if not (start.own and start.metadata and start.metadata.finished):
                fit(ckpt_path=path)
        finally:
            node_cache.release(path.parent)
        return reader.step if step is None else step

    def _finish(self, trainer: Trainer, reporting: Reporting, resumed_from: int | None) -> TrainResult | None:
        if self.publisher is None or self.history is None:
            return None
        if trainer.global_step:
            reporting.report(trainer, phase="uploading")
        self.publisher.close()
        self.history.close()
        ledger = self.publisher.ledger
        if not ledger:
            raise ConfigurationError(
                f"Training took no step from step {trainer.global_step}, so there is no checkpoint. "
                "max_epochs and max_steps count from the start of a resumed run, and the loader must not be empty."
            )
        best = runs.best(ledger, self.spec.metric_mode)
        if self.spec.monitor and best.score is None:
            self.link.say(f"WARNING: No checkpoint has a finite {self.spec.monitor}, so the last one is returned.")
        self.link.say(reporting.summary())
        return TrainResult(
            checkpoint_uri=best.uri,
            last_checkpoint_uri=ledger[-1].uri,
            metrics=Checkpoint.open(self.store.storage, best.uri).own_record().metrics,
            epoch=best.epoch,
            step=best.step,
            resumed_from_step=resumed_from,
            run_uri=self.run.uri,
            dataset_uri=self.spec.dataset_uri,
        )


def work(link: Link, payload: Payload) -> TrainResult | None:
    return Training(link, payload).train()
