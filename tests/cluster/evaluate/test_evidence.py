"""One evaluation of two models, with intervals and slices, and the promotion that follows. NumPy is the oracle."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from airflow.sdk.exceptions import AirflowSkipException
from sklearn.metrics import roc_auc_score

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.pruning.survey import Survey
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.support.data import write_files
from tests.support.loop import Loop
from tests.support.ranks import RankError

MODEL = """
import lightning, torch, torchmetrics
from weighting import weighted
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.unused, self.auc = torch.nn.Linear(1, 1), torchmetrics.classification.BinaryAUROC(validate_args=False)
    def training_step(self, batch):
        return self.unused(batch["x"][:, None]).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)
    def test_step(self, batch):
        score = weighted(batch["x"], batch["noise"])
        self.auc.update(score.sigmoid(), batch["y"])
        self.log_dict({"auc": self.auc, "accuracy": ((score > 0) == batch["y"]).float().mean()})
        self.log("errors", ((score > 0) != batch["y"]).sum().float(), reduce_fx="sum")
class Collecting(Model):
    def __init__(self):
        super().__init__()
        self.kept = {"scores": [], "labels": []}
    def test_step(self, batch):
        self.kept["scores"] += weighted(batch["x"], batch["noise"]).tolist()
        self.kept["labels"] += batch["y"].tolist()
    def on_test_epoch_end(self):
        scores, labels = (torch.tensor(values) for values in self.kept.values())
        pairs = scores[labels == 1][:, None] > scores[labels == 0]
        self.log("auc", int(pairs.sum()) / pairs.numel())
SEEN = []
class Leaking(Model):
    def test_step(self, batch):
        SEEN.append(1)
        self.log("batches", float(len(SEEN)))
def right(batch):
    return ((weighted(batch["x"], batch["noise"]) > 0) == batch["y"]).float()
class Metered(Model):
    outputs = []
    def on_test_start(self):
        self.outputs.append(self)
        self.rows = 0
    def test_step(self, batch):
        self.rows += len(batch["y"])
    def on_test_epoch_end(self):
        self.log_dict({"rows": float(self.rows), "models": float(len(set(self.outputs)))})
class Running(Model):
    def test_step(self, batch):
        SEEN.append(right(batch))
    def on_test_epoch_end(self):
        self.log("accuracy", 1 + torch.cat(SEEN).mean() / 20)
class RankZero(Model):
    def test_step(self, batch):
        if self.trainer.is_global_zero:
            self.log("auc", right(batch).mean(), rank_zero_only=True)
class Fussy(Model):
    def on_test_epoch_end(self):
        self.log("large", 1 / (self.auc.update_count > 1))
class Sampling(Model):
    def test_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 640), 32, drop_last=True)
    train_dataloader = test_dataloader
    def training_step(self, batch):
        return self.unused.weight.sum()
    def test_step(self, batch):
        self.log("loss", (batch + torch.randn_like(batch)).square().mean())
class Fixed(Sampling):
    def test_step(self, batch):
        self.log("loss", batch.view(32, 1).mean())
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.linspace(-1, 1, 64))
class Streaming(Sampling):
    def test_dataloader(self):
        return torch.utils.data.DataLoader(Stream(), 32)
class Serving:
    def __init__(self, folder): ...
    def predict(self, rows):
        return rows[["x"]]
    def score(self, rows):
        return {"accuracy": ((weighted(rows.x, rows.noise) > 0) == rows.y).mean()}
"""
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"truth": RNG.normal(size=1200), "noise": RNG.normal(size=1200), "user": np.arange(1200) // 6})
ROWS["y"] = (ROWS.truth + RNG.normal(size=1200) / 2 > 0).astype(int)
ROWS["region"] = RNG.choice(["east", "west", "north", None], 1200, p=[0.45, 0.4, 0.1, 0.05])
ENCODE = "def encode(f):\n    return dict(x=({}).astype('float32'), noise=f.noise.astype('float32'), y=f.y)\n"
DROPPING = """
def encode(f):
    f = f[f.noise > -1]
    return dict(x=f.truth.to_numpy("float32"), noise=f.noise.to_numpy("float32"), y=f.y.to_numpy())
"""
SOUND, BREAKING = "f.truth", "f.truth * (1 - 2 * (f.region == 'north'))"

pytestmark = pytest.mark.directory_store


class Days(Loop):
    """Each model has modules of the same names, with other content."""

    def __init__(self, groups, preprocess, folder):
        super().__init__(groups, folder)
        self.preprocess, self.root = preprocess, preprocess.defaults["store"]
        self.store["store"] = self.root
        ROWS.to_parquet(folder / "test.parquet")
        ROWS[:32].assign(noise=0.0).to_parquet(folder / "train.parquet")

    def model(self, noise, feature=SOUND, kind="Model", shape="cpu-1-worker", encode=ENCODE, **options):
        files = {"scoring.py": MODEL, "weighting.py": f"def weighted(x, noise):\n    return x + {noise} * noise\n"}
        code = write_files(self.folder / "code", {**files, "features.py": encode.format(feature)})
        source = {split: str(self.folder / f"{split}.parquet") for split in ("train", "test")}
        self.data = self.preprocess(source=source, transform="features:encode")
        given = {"dataset_uri": self.data["dataset_uri"], "recipe": self.preprocess.open(self.data).record.recipe}
        return self.train(
            code, f"scoring:{kind}", shape, **given, global_batch_size=32, trainer_kwargs={"max_steps": 1}, **options
        )

    def evaluate(self, checkpoint, shape="cpu-1-worker", **arguments):
        return super().evaluate(checkpoint, shape, dataset=self.data, **arguments)


@pytest.fixture
def days(groups, preprocess, tmp_path):
    return Days(groups, preprocess, tmp_path)


def oracle(scores, rows=ROWS):
    right = (scores[rows.index] > 0) == rows.y
    return {"auc": roc_auc_score(rows.y, scores[rows.index]), "accuracy": right.mean(), "errors": (~right).sum()}


def test_one_job_scores_both_and_decides_as_two_do(days):
    first = days.evaluate(days.model(1.5), baseline="m@production")
    assert first["baseline_metrics"] is None and days.promote(first, "auc")["comparisons"] == []
    candidate, grouped = days.model(0.2, BREAKING), {"slice_by": "region", "resample_by": "user"}

    both = days.evaluate(candidate, baseline="m@production", **grouped)
    new, old = (days.evaluate(one, **grouped) for one in (candidate, "m@production"))

    ours, theirs = ROWS.truth * (1 - 2 * (ROWS.region == "north")) + 0.2 * ROWS.noise, ROWS.truth + 1.5 * ROWS.noise
    assert (both["metrics"], both["baseline_metrics"]) == (pytest.approx(oracle(ours)), pytest.approx(oracle(theirs)))
    assert (both["intervals"], both["baseline_intervals"]) == (new["intervals"], old["intervals"])
    by_user = (((ours > 0) == ROWS.y).astype(int) - ((theirs > 0) == ROWS.y)).groupby(ROWS.user).mean()
    assert np.ptp(both["difference_intervals"]["accuracy"]) / 4 == pytest.approx(by_user.sem(), rel=0.4)
    assert both["slices"][0]["value"] == "north" and both["slice_count"] == 4
    for found in both["slices"]:
        rows = ROWS[ROWS.region.fillna("") == (found["value"] or "")]
        assert (found["rows"], found["metrics"]) == (len(rows), pytest.approx(oracle(ours, rows)))
        assert found["baseline_metrics"] == pytest.approx(oracle(theirs, rows))

    messages = []
    for scores in ({"candidate": both}, {"candidate": new, "baseline": old}):
        with pytest.raises(AirflowSkipException, match="its accuracy where region=north") as rejection:
            days.promote(metric="auc", guards={"accuracy": 0.02}, **scores)
        messages.append(str(rejection.value))
    assert messages[0] == messages[1]
    with pytest.raises(ConfigurationError, match="different resample_by"):
        days.promote(new, "auc", baseline=days.evaluate("m@production"))

    promoted = days.promote(both, "auc", guards={"accuracy": 0.9})
    store = Store(Storage(), days.root)
    for stage in Survey(store, time.time() + 1).deletions().stages:
        store.storage.delete([entry.uri for entry in stage])
    main, *guards = promoted["comparisons"]
    assert 0 < main["interval"][0] < main["gain"] == pytest.approx(both["differences"]["auc"]) and len(guards) == 5
    assert Alias(store, "m", "production").current().comparisons[0].interval == main["interval"]
    assert len(json.loads(Path(promoted["comparisons_uri"]).read_text())["comparisons"]) == 6
    assert len(json.loads(Path(both["report_uri"]).read_text())["slices"]) == 4


@pytest.mark.parametrize("kind", ["Model", "Collecting"])
def test_the_intervals_are_the_same_on_any_workers_and_for_a_metric_that_a_hook_computes(days, kind):
    plain, trained = days.evaluate(days.model(1), slice_by="region"), days.model(1, kind=kind)

    for shape in ("cpu-2-workers", "ddp-2-workers") if kind == "Model" else ("cpu-2-workers",):
        found = days.evaluate(trained, shape, slice_by="region")

        assert found["intervals"]["auc"] == pytest.approx(plain["intervals"]["auc"], abs=1e-5)
        by_value = [{one["value"]: one["metrics"]["auc"] for one in result["slices"]} for result in (found, plain)]
        assert by_value[0] == pytest.approx(by_value[1], abs=1e-5)
    assert np.ptp(plain["intervals"]["errors"]) == pytest.approx(1200 * np.ptp(plain["intervals"]["accuracy"]), 1e-3)


def test_a_predictor_class_has_intervals_and_can_be_a_baseline(days):
    served, plain = days.model(1, predictor="scoring:Serving"), days.model(1)

    beside = days.evaluate(plain, "cpu-2-workers", baseline=served, resample_by="user")

    assert beside["baseline_intervals"]["accuracy"] == pytest.approx(beside["intervals"]["accuracy"], abs=1e-5)
    assert beside["difference_intervals"] == {"accuracy": pytest.approx([0, 0], abs=4 / 200)}


def test_what_cannot_be_measured_is_said_or_refused(days):
    trained = days.model(1)

    with pytest.raises(RankError, match="slice_by may give 250 slices, but 'truth' has 1,200 values"):
        days.evaluate(trained, slice_by="truth")
    with pytest.raises(ConfigurationError, match="Did you mean 'region'"):
        days.evaluate(trained, slice_by="regoin")
    assert "intervals=False" in days.evaluate(trained, intervals=False)["no_intervals"]
    leaking = days.evaluate(days.model(1, kind="Leaking"))
    assert leaking["intervals"] == {} and "keeps state" in leaking["no_intervals"]
    assert "keeps state" in days.evaluate(days.model(1, kind="Running"))["no_intervals"]
    assert leaking["metrics"]["batches"] == pytest.approx((256 * 10 + 176 * 5) / 1200)


def test_a_transform_that_drops_rows_and_their_index_is_sliced_by_a_raw_column(days):
    trained = days.model(1, encode=DROPPING)

    found = {one["value"]: one for one in days.evaluate(trained, slice_by="region")["slices"]}

    kept = ROWS[ROWS.noise > -1]
    for region, rows in kept.groupby("region"):
        assert (found[region]["rows"], found[region]["metrics"]) == (
            len(rows),
            pytest.approx(oracle(kept.truth + kept.noise, rows)),
        )
    with pytest.raises(RankError, match="resample_by names 'truth', but the transform's rows cannot be traced"):
        days.evaluate(trained, resample_by="truth")


def test_a_baseline_with_the_same_code_gets_all_rows_and_none_of_the_candidates_state(days):
    trained = days.model(1, kind="Metered")

    both = days.evaluate(trained, "cpu-2-workers", baseline=trained, intervals=False)

    assert both["metrics"] == both["baseline_metrics"] == {"rows": 1200, "models": 1}


def test_every_slice_has_what_a_step_logs_on_rank_zero_or_before_a_hook_fails(days):
    scores = ROWS.truth + ROWS.noise
    expected = {region: oracle(scores, rows)["accuracy"] for region, rows in ROWS.fillna("").groupby("region")}

    for kind, metric in (("RankZero", "auc"), ("Fussy", "accuracy")):
        slices = days.evaluate(days.model(1, kind=kind), "cpu-2-workers", slice_by="region")["slices"]

        assert {one["value"] or "": one["metrics"][metric] for one in slices} == pytest.approx(expected)
    assert {one["value"] for one in slices if one["metrics"]["large"] is None} == {"north", None}


def test_a_model_with_its_own_loader_has_intervals_or_says_why_not(days):
    days.model(1)
    trained = (
        days.train(days.folder / "code", f"scoring:{kind}", trainer_kwargs={"max_steps": 1})
        for kind in ("Sampling", "Fixed", "Streaming")
    )

    sampling, fixed, streaming = (Loop.evaluate(days, one) for one in trained)

    assert sampling["intervals"]["loss"][0] < 4 / 3 < sampling["intervals"]["loss"][1]
    assert "no metric on any part" in fixed["no_intervals"] and "with indexes" in streaming["no_intervals"]
