"""Evaluating a model that has a predictor class. Its `score` gets the whole split, and then each subset of it."""

from dataclasses import replace

import torch.distributed
from lightning.pytorch import seed_everything

from airflow_provider_rayxla.checkpoints import predictors
from airflow_provider_rayxla.cluster.evaluate import subsets
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.cluster.trainer.trained import build_predictor
from airflow_provider_rayxla.distributed import control
from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.dataset import CARRIED
from airflow_provider_rayxla.protocol.evaluate import Scored, ScoredModel
from airflow_provider_rayxla.protocol.scoring import Batches, Scoring
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.upstream.patching import replaced
from airflow_provider_rayxla.usercode import building


def evaluate(link: Link, payload: Payload[ScoredModel], dataset: Dataset, chosen: list[subsets.Subset]) -> Scored:
    """Rank 0 does the work. There are other ranks only if the job's other model has no predictor class."""
    scored = None
    if not link.rank:
        with replaced(torch.distributed, "is_initialized", lambda: False):
            scored = _evaluate(link, payload, dataset, chosen)
    return control.broadcast("scoring with a predictor class", scored)  # type: ignore[return-value]


def _evaluate(link: Link, payload: Payload[ScoredModel], dataset: Dataset, chosen: list[subsets.Subset]) -> Scored:
    predictor, rows = build_predictor(payload), dataset.to_arrow(payload.spec.asked.split)
    rows = rows.drop_columns([name for name in rows.column_names if name.startswith(CARRIED)])
    # A script that reads its own data had no rows to prove its class on. These come before any promotion.
    if not predictors.find_proof(predictor.checkpoint) and (proof := predictor.prove(rows)):
        predictors.add_proof(predictor.checkpoint, proof)
    link.update(phase="evaluating")
    seed_everything(0, verbose=False)
    metrics, wanted, failures = predictor.score(rows), subsets.to_measure(chosen), list[str]()

    def score(index: int) -> Metrics:
        link.tick()
        link.update(phase="measuring the noise", done=index, total=len(wanted), unit="subsets")
        seed_everything(index, verbose=False)
        try:
            return predictor.score(rows.take(wanted[index]))
        except Exception as error:
            failures.append(building.as_typed(error).message)
            return {}

    evidence = subsets.evidence(payload.spec, chosen, metrics, map(score, range(len(wanted))))
    if failures:
        link.say(
            f"score failed on {len(failures)} of {len(wanted)} parts of the rows: {failures[0]}. If rows belong "
            "together, as those of a series do, give resample_by."
        )
    scoring = Scoring(Batches(len(rows), 1, len(rows)), batch_independent=list(metrics))
    return Scored(replace(payload.spec.asked, metrics=metrics, rows=len(rows), scoring=scoring), evidence)
