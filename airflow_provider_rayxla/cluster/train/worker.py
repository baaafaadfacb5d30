"""One attempt on one worker, in the order in which things happen. Every rank runs all of it."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import MLFlowLogger

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.reading import OPTIMIZERS, WEIGHTS
from airflow_provider_rayxla.checkpoints.restoring import ResumeCheckpointIO, SafeCheckpointIO, local_copy
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.train import feeds, history, user_checkpoints
from airflow_provider_rayxla.cluster.train.artifacts import Artifacts
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.train.monitoring import Monitoring
from airflow_provider_rayxla.cluster.train.payload import Payload
from airflow_provider_rayxla.cluster.train.progress import DataWait, Reporting, advice_for
from airflow_provider_rayxla.cluster.train.proving import Proving
from airflow_provider_rayxla.cluster.train.resuming import Resuming, skip_tuning
from airflow_provider_rayxla.cluster.train.saving import Saving
from airflow_provider_rayxla.cluster.train.script_training import ScriptTraining
from airflow_provider_rayxla.cluster.train.tracking import mlflow_connected
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.scoring import ScoringRecorder
from airflow_provider_rayxla.cluster.trainer.workspace import workspace
from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.upstream.lightning import loggers, loops, trainers
from airflow_provider_rayxla.usercode.scripts import Fit


def work(link: Link, payload: Payload) -> TrainResult | None:
    """What the driver calls on each worker. Rank 0 returns the result."""
    return train(Attempt(link, payload))


def train(attempt: Attempt) -> TrainResult | None:
    """Train in a copy of `working_dir`, and save the files written there whether training succeeds or fails."""
    spec, job = attempt.spec, attempt.payload.job
    with workspace(attempt.store.storage, job.code_uri, job.job_id, attempt.number) as folder, ExitStack() as stack:
        artifacts = Artifacts(attempt.run, attempt.number, folder)
        stack.enter_context(mlflow_connected(attempt, artifacts))

        def rescue() -> None:
            if attempt.publisher:
                attempt.publisher.wait_after_failure()
            artifacts.rescue()

        attempt.link.on_exit = rescue if artifacts.copies or spec.checkpoint_format == "sharded" else None
        # A barrier. Each node has just listed the folder, and a file written before that would not count as new.
        control.gather("entering the working folder", None)
        lightning.seed_everything(spec.seed, workers=True, verbose=False)
        try:
            with loggers.wandb_continued(attempt.run.name):
                if script := spec.model.script:
                    result = ScriptTraining(attempt, artifacts, script, partial(fit, attempt, artifacts)).run()
                else:
                    result = _train_model(attempt, artifacts)
        except BaseException:
            rescue()
            attempt.link.on_exit = None
            raise
        if artifacts.copies:
            # The node's other workers may still write. A barrier would fail if a script has ended the process group.
            node_cache.wait_for_others(folder)
        artifacts.close()
        if result and spec.model.predictor:
            # Imported here, because it imports pandas.
            from airflow_provider_rayxla.cluster.train import predictor_files

            predictor_files.publish(attempt, spec.model.predictor, result, artifacts.workspace)
        return result


def _train_model(attempt: Attempt, artifacts: Artifacts) -> TrainResult | None:
    """Build the model, the Trainer and the loaders from the task's arguments. A script builds its own."""
    spec = attempt.spec
    model = builders.build_model(spec.model, attempt.payload.objects)
    datamodule = builders.build_datamodule(spec.model, attempt.dataset)
    attempt.link.tick()
    trainer = builders.build_trainer(spec.trainer_kwargs, spec.shape.strategy, [], artifacts.workspace)
    training, validation = feeds.make(attempt, trainer, model) if datamodule is None else (None, None)
    call = Fit(trainer, model, training, validation, datamodule)
    return fit(attempt, artifacts, call, validation.rows_in if validation else None)


def fit(
    attempt: Attempt, artifacts: Artifacts, call: Fit, rows_in: Callable[[int], int] | None = None
) -> TrainResult | None:
    """One call of `Trainer.fit`, ours or a script's. `rows_in` says how many rows a validation batch has."""
    trainer, spec, link = call.trainer, attempt.spec, attempt.link

    # 1. Connect the user's loggers and files to the store.
    _keep_files(attempt, artifacts, trainer)
    retention = user_checkpoints.Retention(trainer)
    trainer.strategy.checkpoint_io = retention

    # 2. Add our callbacks after the user's.
    reporting = Reporting(link, attempt.history, attempt.payload.started_at, spec.global_batch_size)
    waiting = DataWait(link.say, advice_for(spec))
    loops.around_each_fetch(trainer, waiting.asking, waiting.received)
    resuming = Resuming(attempt)
    recorder = ScoringRecorder(rows_in, has_dataset=attempt.dataset is not None)
    monitoring = Monitoring(attempt, recorder)
    proving = Proving(attempt)
    saving = Saving(attempt, reporting, resuming, retention, monitoring, proving)
    # `reporting` stays, for a script that tests or predicts after `fit`.
    during_fit = [_Setup(attempt, artifacts, retention), recorder, monitoring, proving, saving, resuming]
    # Lightning sets `callbacks` from outside the class, so mypy does not know of it.
    trainer.callbacks += [reporting, *during_fit]  # type: ignore[attr-defined]

    # 3. Say where to start, and train. `Saving` passes each checkpoint to the publisher, which uploads it meanwhile.
    with ExitStack() as cleanup:
        call, reader = _set_start(attempt, call, cleanup)
        call.run()

    # 4. Wait until the last checkpoint is published, and name the best one.
    link.last_report = None
    saving.after_fit(trainer)
    trainer.callbacks = [one for one in trainer.callbacks if one not in during_fit]  # type: ignore[attr-defined]
    if trainer.global_step:
        reporting.report(trainer, phase="uploading")
    result = attempt.result(trainer.global_step, reader.step if reader else None)
    retention.published(math.inf)
    link.say(reporting.summary())
    return result


def _keep_files(attempt: Attempt, artifacts: Artifacts, trainer: Trainer) -> None:
    if not artifacts.use_root(trainer.default_root_dir):
        attempt.link.say(f"default_root_dir is {trainer.default_root_dir}, which is not copied to artifacts_uri.")
    history.open_loggers(trainer)
    control.gather("opening the loggers", None)
    artifacts.begin()
    artifacts.flush_loggers = partial(history.flush_loggers, trainer)
    # `prepare_data` usually writes downloads. Every attempt makes those again, so they are not artifacts.
    trainers.around_prepare_data(trainer, artifacts.ignoring)
    history.listen_to_loggers(trainer, attempt.history)
    if attempt.history and attempt.spec.is_tracked:
        attempt.history.has_mlflow_logger = any(isinstance(logger, MLFlowLogger) for logger in trainer.loggers)
    control.gather("fetching the artifacts", None)


class _Setup(Callback):
    """What has to wait until `fit` has begun, because only then has the model added its own callbacks."""

    def __init__(self, attempt: Attempt, artifacts: Artifacts, retention: user_checkpoints.Retention) -> None:
        self.attempt, self.artifacts, self.retention = attempt, artifacts, retention

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.attempt.begin_publishing(trainer, self.artifacts.workspace, self.artifacts.sync, self.retention.published)
        for folder in user_checkpoints.folders_left_on_the_node(trainer):
            self.attempt.link.say(
                f"WARNING: ModelCheckpoint writes to {folder}, outside the root folder, so not to artifacts_uri."
            )
        if self.attempt.start.uri:
            skip_tuning(trainer)


def _set_start(attempt: Attempt, call: Fit, cleanup: ExitStack) -> tuple[Fit, SafeCheckpointIO | None]:
    """Arrange a resume or a warm start. For a resume, also return the reader, which learns the checkpoint's step."""
    start, strategy = attempt.start, call.trainer.strategy
    if start.uri is None:
        if not attempt.spec.warm_start:
            attempt.link.say("Starting from the model's initial weights.")
        attempt.prepare_warm_start(call.trainer)
        return call, None
    checkpoint = Checkpoint(attempt.store.storage, start.uri, start.metadata)
    path = local_copy(checkpoint, attempt.payload.job.job_id)
    cleanup.callback(node_cache.release, path.parent)
    attempt.link.say(f"Resuming from {f'step {start.metadata.step}, ' if start.metadata else ''}{start.uri}")
    # A worker that holds only a shard of each parameter reads only that part of each tensor.
    lazy = (OPTIMIZERS, WEIGHTS) if getattr(strategy, "shards_parameters", False) else ()
    reader = SafeCheckpointIO(start.uri, lazy, own_code=attempt.runs_code_of_start)
    strategy.checkpoint_io = ResumeCheckpointIO(strategy.checkpoint_io, path, reader)
    if start.own:
        loops.end_even_if_done(call.trainer)
        # An uninterrupted run makes no sanity check at this step, and validation hooks may change the model's state.
        call.trainer.num_sanity_val_steps = 0
    return replace(call, ckpt_path=path), reader
