"""Evaluating a model that has a predictor class. One worker gives its `score` the whole split."""

from dataclasses import replace

from lightning.pytorch import seed_everything

from airflow_provider_rayxla.checkpoints import predictors
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.cluster.trainer.trained import build_predictor
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec
from airflow_provider_rayxla.protocol.scoring import Batches, Scoring
from airflow_provider_rayxla.store.datasets.dataset import Dataset


def evaluate(link: Link, payload: Payload[EvaluateSpec], dataset: Dataset) -> EvaluateResult:
    predictor, rows = build_predictor(payload), dataset.to_arrow(payload.spec.asked.split)
    # A script that reads its own data had no rows to prove its class on. These come before any promotion.
    if not predictors.find_proof(predictor.checkpoint) and (proof := predictor.prove(rows)):
        predictors.add_proof(predictor.checkpoint, proof)
    link.tick()
    link.update(phase="evaluating")
    seed_everything(0, verbose=False)
    metrics = predictor.score(rows)
    scoring = Scoring(Batches(len(rows), 1, len(rows)), batch_independent=list(metrics))
    return replace(payload.spec.asked, metrics=metrics, rows=len(rows), scoring=scoring)
