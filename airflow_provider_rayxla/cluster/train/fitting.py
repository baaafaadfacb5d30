"""One call of `Trainer.fit`, ours or a script's, with our checkpoints, resume and progress."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from lightning.pytorch import Callback, LightningModule, Trainer

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.checkpoint_files import OPTIMIZERS, WEIGHTS
from airflow_provider_rayxla.cluster.train import changed_state, loggers, starting_point, user_checkpoints
from airflow_provider_rayxla.cluster.train.artifacts import Artifacts
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.train.checkpoint_callback import Saving
from airflow_provider_rayxla.cluster.train.data_wait import DataWait, advice_for
from airflow_provider_rayxla.cluster.train.monitoring import Monitoring
from airflow_provider_rayxla.cluster.train.progress_callback import Reporting
from airflow_provider_rayxla.cluster.train.resume_callback import Resuming
from airflow_provider_rayxla.cluster.train.warm_starts import load_weights
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.metric_weights import EveryRowOnce
from airflow_provider_rayxla.cluster.trainer.scoring import ScoringRecorder
from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.upstream.lightning import loops, trainers
from airflow_provider_rayxla.usercode.scripts import Fit


class _Setup(Callback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.action()


def warm_start(attempt: Attempt, call: Fit) -> None:
    if (uri := attempt.spec.warm_start) and not attempt.start.uri:
        checkpoint, job_id = Checkpoint.open(attempt.store.storage, uri), attempt.payload.job.job_id
        load = partial(
            load_weights, call.trainer.strategy, checkpoint, job_id, attempt.link.say, grows=attempt.spec.grows
        )
        builders.when_weights_load(call.trainer, load)


def _keep_files(attempt: Attempt, artifacts: Artifacts, trainer: Trainer) -> None:
    if not artifacts.use_root(trainer.default_root_dir):
        attempt.link.say(f"default_root_dir is {trainer.default_root_dir}, which is not copied to artifacts_uri.")
    loggers.open_folders(trainer)
    control.gather("opening the loggers", None)
    artifacts.begin()
    artifacts.flush_loggers = partial(loggers.flush, trainer)
    # Downloads, as a rule, which every attempt makes again.
    trainers.around_prepare_data(trainer, artifacts.ignoring)
    loggers.listen(trainer, attempt.history)
    control.gather("fetching the artifacts", None)


def _from_start(attempt: Attempt, call: Fit, stack: ExitStack) -> tuple[Fit, starting_point.SafeCheckpointIO | None]:
    start = attempt.start
    if start.uri is None:
        if not attempt.spec.warm_start:
            attempt.link.say("Starting from the model's initial weights.")
        warm_start(attempt, call)
        return call, None
    checkpoint = Checkpoint(attempt.store.storage, start.uri, start.metadata)
    path = starting_point.local_copy(checkpoint, attempt.payload.job.job_id)
    stack.callback(node_cache.release, path.parent)
    attempt.link.say(f"Resuming from {f'step {start.metadata.step}, ' if start.metadata else ''}{start.uri}")
    in_pieces = getattr(call.trainer.strategy, "shards_parameters", False)
    reader = starting_point.SafeCheckpointIO(start.uri, (OPTIMIZERS, WEIGHTS) if in_pieces else ())
    reader.serve(call.trainer.strategy, path)
    if start.own:
        loops.end_even_if_done(call.trainer)
        # An undisturbed run has no such pass here, and validation hooks may count or change things.
        call.trainer.num_sanity_val_steps = 0
    return replace(call, ckpt_path=path), reader


def fit(
    attempt: Attempt, artifacts: Artifacts, call: Fit, rows_in: Callable[[int], int] | None = None
) -> TrainResult | None:
    """Rank 0 gets the result. `rows_in` says how many rows of each validation batch count."""
    trainer, spec, link = call.trainer, attempt.spec, attempt.link
    _keep_files(attempt, artifacts, trainer)
    retention = user_checkpoints.Retention(trainer)
    reporting = Reporting(link, attempt.history, attempt.payload.started_at, spec.global_batch_size)
    waiting = DataWait(link.say, advice_for(spec))
    loops.around_each_fetch(trainer, waiting.asking, waiting.received)
    resuming = Resuming(attempt)
    counting = EveryRowOnce(rows_in)
    recorder = ScoringRecorder(counting, feeds=rows_in is not None, has_dataset=attempt.dataset is not None)
    monitoring = Monitoring(attempt, recorder)
    saving = Saving(attempt, reporting, resuming, retention, monitoring)

    def set_up() -> None:
        attempt.begin_publishing(trainer, artifacts.sync, retention.published)
        for folder in user_checkpoints.folders_left_on_the_node(trainer):
            link.say(f"WARNING: ModelCheckpoint writes to {folder}, outside the root folder, so not to artifacts_uri.")
        if attempt.start.uri:
            changed_state.skip_tuning(trainer)

    for_fit_alone = [_Setup(set_up), recorder, monitoring, saving, resuming]
    trainer.callbacks += [counting, reporting, *for_fit_alone]
    with ExitStack() as stack:
        call, reader = _from_start(attempt, call, stack)
        call.run()
    link.last_report = None
    saving.after_fit(trainer)
    trainer.callbacks = [callback for callback in trainer.callbacks if callback not in for_fit_alone]
    if trainer.global_step:
        reporting.report(trainer, phase="uploading")
    result = attempt.result(trainer.global_step, reader.step if reader else None)
    retention.published(math.inf)
    link.say(reporting.summary())
    return result
