"""A daily retrain from a table, split by time, whose vocabulary grows."""

from datetime import date
from functools import partial

import pyarrow as pa
import pytest

from airflow_provider_rayxla.opening import Checkpoint
from tests.support.tables import Delta
from tests.support.tasks import Task

SALES = {"m": 1.0, "k": 2.0, "a": 3.0, "c": 4.0}


def day(number, shops):
    names = list(shops) * (8 // len(shops))
    return pa.table({"day": [date(2026, 1, number)] * 8, "shop": names, "sales": [SALES[name] for name in names]})


@pytest.mark.long
def test_new_shops_are_learnt_old_ones_keep_their_weights_and_the_champion_its_state(airflow, s3, store):
    table, run = Delta(s3, day(1, "mk"), ["day"]), partial(Task, airflow, store=store)

    def preprocess(today, fit="shops:append"):
        """Yesterday trains and today validates, so a shop that was open only before gets no gradient."""
        splits = {"train": f"2026-01-0{today - 1}", "val": f"2026-01-0{today}"}
        code = {"fit": fit, "transform": "shops:encode", "extend_from": "sales@production"}
        return run("RayPreprocessOperator", source=table.root, split_time_by="day", splits=splits, **code).result()

    def train(dataset):
        options = {"global_batch_size": 8, "trainer_kwargs": {"max_epochs": 30}, "warm_start": "sales@production"}
        model = {"model": "shop_model:Sales", "object_args": {"state": dataset["state_uri"]}}
        return run("RayXLATrainOperator", dataset=dataset, device="cpu", **model, **options)

    def evaluate(checkpoint, dataset, split):
        return run("RayXLAEvaluateOperator", checkpoint=checkpoint, dataset=dataset, split=split, device="cpu").result()

    weights, champion = [0.0], None
    for today, shops, known in ((2, "a", "km"), (3, "c", "kma"), (4, "ak", "kmac")):
        table.append(day(today, shops))
        dataset = preprocess(today)
        result = (task := train(dataset)).result()
        checkpoint = Checkpoint.open(table.storage, result["checkpoint_uri"])
        old, weights = weights, checkpoint.load_model().sales.weight.flatten().tolist()
        assert weights[: len(old)] == old and weights[1:] == pytest.approx([SALES[name] for name in known], abs=1e-3)
        assert checkpoint.metadata["source_version"] == dataset["source_version"] == today - 1
        assert (f"after them: sales.weight ({len(old)}, 1) -> ({len(weights)}, 1)" in task.log()) == bool(champion)
        rules = {"model_name": "sales", "metric": "error", "min_improvement": -100}
        baseline = champion and evaluate(champion, dataset, "val")
        champion = run("PromoteCheckpointOperator", candidate=result, baseline=baseline, **rules).result()
        if today == 3:
            assert (baseline["metrics"]["error"], baseline["warning"]) == (pytest.approx(SALES["c"] ** 2), None)
            earlier = result, dataset

    # Day three's champion knows "a" and "k", by its own state.
    assert baseline["metrics"]["error"] == pytest.approx(0, abs=1e-5)
    leaky = evaluate(champion, earlier[1], "val")
    assert "trained on 'day' from 2026-01-01" in leaky["warning"]
    staging = {**rules, "candidate": leaky, "alias": "staging"}
    assert leaky["warning"] in run("PromoteCheckpointOperator", **staging).error()["message"]
    again = run("PromoteCheckpointOperator", **staging, allow_seen_rows=True).wait("success")
    assert leaky["warning"] in again.xcom("rayxla_comparison")
    assert "state['shops'][0] was 'k' and is 'a'" in str(train(preprocess(4, "shops:sort")).error())
