"""What each training worker does."""

import lightning

from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.train import feeds, fitting
from airflow_provider_rayxla.cluster.train.artifacts import Artifacts
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.train.job import Payload
from airflow_provider_rayxla.cluster.train.script_training import ScriptTraining
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.workspace import workspace
from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.usercode.scripts import Fit


def _train_model(attempt: Attempt, artifacts: Artifacts) -> TrainResult | None:
    spec = attempt.spec
    model = builders.build_model(spec.model, attempt.payload.objects)
    datamodule = builders.build_datamodule(spec.model, attempt.dataset)
    attempt.link.tick()
    trainer = builders.build_trainer(spec.trainer_kwargs, spec.shape.strategy, [], artifacts.workspace)
    training, validation = feeds.make(attempt, trainer, model) if datamodule is None else (None, None)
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

        attempt.link.last_words = rescue if artifacts.copies or spec.checkpoint_format == "sharded" else None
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
