"""What each training worker does."""

from functools import partial

import lightning
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed, TrainingFeed
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.train import fitting
from airflow_provider_rayxla.cluster.train.artifacts import Artifacts
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.train.job import Payload
from airflow_provider_rayxla.cluster.train.script_training import ScriptTraining
from airflow_provider_rayxla.cluster.trainer import builders, internals
from airflow_provider_rayxla.cluster.trainer.metric_weights import evaluation_feed
from airflow_provider_rayxla.cluster.trainer.workspace import workspace
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.usercode.batching import Batching, make_collate
from airflow_provider_rayxla.usercode.scripts import Fit
from airflow_provider_rayxla.xla import control, process


def _feeds(attempt: Attempt, model: LightningModule) -> tuple[TrainingFeed | None, EvaluationFeed | None]:
    spec, dataset = attempt.spec, attempt.dataset
    if dataset is None or spec.global_batch_size is None:
        return None, None
    batching = Batching(spec.seed, attempt.link.rank, make_collate(spec.model))
    training = TrainingFeed(dataset, "train", spec.global_batch_size, process.current().world_size, batching)
    training.shuffle = spec.shuffle
    attempt.link.say(
        f"Training on {training.rows:,} rows in {len(training):,} batches of {spec.global_batch_size} per epoch. "
        f"The incomplete last batch of {training.rows % spec.global_batch_size} rows is dropped."
    )
    validates = "val" in dataset.splits and dataset.rows("val") and is_overridden("validation_step", model)
    return training, evaluation_feed(dataset, "val", spec.global_batch_size, batching) if validates else None


def _train_model(attempt: Attempt, artifacts: Artifacts) -> TrainResult | None:
    spec = attempt.spec
    model = builders.build_model(spec.model, attempt.payload.objects)
    datamodule = builders.build_datamodule(spec.model, attempt.dataset)
    training, validation = _feeds(attempt, model) if datamodule is None else (None, None)
    attempt.link.tick()
    trainer = builders.build_trainer(spec.trainer_kwargs, spec.shape.strategy, [], artifacts.workspace)
    if training is not None:
        training.position = partial(internals.position, trainer)
    call = Fit(trainer, model, training, validation, datamodule)
    return fitting.fit(attempt, artifacts, call, validation.rows_in if validation else None)


def train(attempt: Attempt) -> TrainResult | None:
    spec, job = attempt.spec, attempt.payload.job
    with workspace(attempt.store.storage, job.code_uri, job.job_id, attempt.number) as folder:
        artifacts = Artifacts(attempt.run, attempt.number, folder)

        def rescue() -> None:
            if attempt.publisher:
                attempt.publisher.linger()
            artifacts.rescue()

        attempt.link.last_words = rescue if artifacts.copies else None
        # No rank may write before its node has noted what is there.
        control.gather("entering the working folder", None)
        lightning.seed_everything(spec.seed, workers=True, verbose=False)
        try:
            script = spec.model.script
            result = ScriptTraining(attempt, artifacts, script).run() if script else _train_model(attempt, artifacts)
        except BaseException:
            rescue()
            attempt.link.last_words = None
            raise
        if artifacts.copies:
            # Not a barrier: a script may have ended the process group.
            node_cache.wait_for_others(folder)
        artifacts.close()
        return result


def work(link: Link, payload: Payload) -> TrainResult | None:
    return train(Attempt(link, payload))
