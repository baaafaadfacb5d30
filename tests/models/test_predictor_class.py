"""`predictor=`: the user's class loads what the script saved, and the script is never run again."""

import shutil
import time
from pathlib import Path

import pandas as pd
import pytest

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.errors import ChangedModelError, ConfigurationError, DataError
from airflow_provider_rayxla.pruning.survey import Survey
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from tests.support.data import write_files
from tests.support.datasets import make_dataset
from tests.support.loop import Loop
from tests.support.ranks import RankError

CODE = {
    "encoding.py": "class Encoder(dict): ...\n",
    "train.py": """
import pathlib, pickle, sys, lightning, pandas as pd, torch
from encoding import Encoder
rows = pd.read_csv(sys.argv[1]) if sys.argv[1].endswith(".csv") else pd.read_parquet(sys.argv[1] + "/train")
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        return (self.bias - 1).square()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)
lightning.Trainer(max_epochs=1).fit(Model(), torch.utils.data.DataLoader(range(4)))
pathlib.Path("encoder.pkl").write_bytes(pickle.dumps(Encoder(rows.groupby("shop").y.mean())))
""",
    "serve.py": """
import os, pickle, pandas as pd, torch
class Model:
    def __init__(self, folder):
        self.means = pickle.loads((folder / "encoder.pkl").read_bytes())
        self.bias = torch.load(folder / "model.ckpt")["state_dict"]["bias"].item() * int(os.environ.get("BIAS", 1))
    def predict(self, rows):
        return pd.DataFrame({"guess": rows.shop.map(self.means).to_numpy() + self.bias})
    def score(self, rows):
        return {"mae": abs(self.predict(rows).guess - rows.y).mean()}
class Sorting(Model):
    def predict(self, rows):
        return super().predict(rows.sort_values("shop"))
class Filtering(Model):
    def predict(self, rows):
        return rows.assign(guess=super().predict(rows).guess).query("shop != 'b'")[::-1][["guess"]]
class PerShop(Model):
    def predict(self, rows):
        return rows.groupby("shop").agg(rows=("id", "size"))
class Broken(Model):
    def __init__(self, folder):
        (folder / "absent.pkl").read_bytes()
""",
}
SHOPS = pd.DataFrame({"id": range(30), "shop": list("cba") * 10, "y": [3.0, 2, 1] * 10})


@pytest.fixture
def loop(groups, tmp_path):
    loop = Loop(groups, tmp_path)
    loop.dataset = make_dataset(loop.root, 7, train=SHOPS, test=SHOPS).uri
    SHOPS.to_csv(tmp_path / "shops.csv", index=False)
    return loop


def train(loop, name="Model", data=None, code=CODE, shape="cpu-1-worker", **options):
    given = {} if data else {"dataset_uri": loop.dataset}
    folder = write_files(loop.folder / "code", code)
    return loop.train(folder, ["train.py", data or "{dataset}"], shape, predictor=f"serve:{name}", **given, **options)


def test_it_scores_predicts_and_outlasts_its_data_its_runs_files_and_a_pruning(loop, monkeypatch):
    trained = train(
        loop, data=shutil.copy(loop.folder / "shops.csv", own := loop.folder / "own.csv"), shape="ddp-2-workers"
    )
    own.unlink()
    shutil.rmtree(trained["artifacts_uri"])

    scored = loop.evaluate(trained, dataset=loop.dataset)
    loop.promote(scored, "mae")
    for stage in Survey(store := Store(Storage(), loop.root), time.time() + 1).deletions().stages:
        store.storage.delete([entry.uri for entry in stage])
    batch = loop.predict("m@production", source=str(loop.folder / "shops.csv"), keep_columns=["id"])
    champion = open_checkpoint("m@production", store=loop.root)

    assert (scored["metrics"], scored["rows"]) == ({"mae": 1}, 30)
    assert batch.to_dict("list") == {"id": SHOPS.id.tolist(), "guess": (SHOPS.y + 1).tolist()}
    pd.testing.assert_frame_equal(champion.predictor().predict(SHOPS, "id"), batch)
    monkeypatch.setenv("BIAS", "2")
    with pytest.raises(ChangedModelError, match=r"serve:Model no longer answers .* BIAS \(was unset\)"):
        champion.predictor()


def test_training_on_a_dataset_records_the_proof_itself(loop, monkeypatch):
    checkpoint = open_checkpoint(train(loop))
    monkeypatch.setenv("BIAS", "2")

    with pytest.raises(ChangedModelError, match="guess was 4, and is now 5"):
        checkpoint.predictor()


def test_a_batch_job_gives_it_all_rows_at_once_unless_there_is_a_batch_size(loop):
    trained = train(loop, "PerShop")

    whole = loop.predict(trained, dataset=loop.dataset, keep_columns=["shop"])
    in_batches = loop.predict(trained, dataset=loop.dataset, global_batch_size=3)

    assert whole.to_dict("list") == {"shop": list("abc"), "rows": [20] * 3}
    assert set(in_batches.rows) == {1}


def test_an_id_is_kept_only_beside_its_own_prediction(loop):
    kept = open_checkpoint(train(loop, "Filtering")).predictor().predict(SHOPS, ["id", "y"])

    assert kept.id.tolist() == SHOPS.id[SHOPS.shop != "b"].tolist()[::-1] and (kept.guess == kept.y + 1).all()
    for name in ("Sorting", "PerShop"):
        with pytest.raises(DataError, match="cannot be seen which row each prediction"):
            open_checkpoint(train(loop, name)).predictor().predict(SHOPS, "id")


def test_a_class_that_cannot_be_built_fails_the_training_and_a_corrected_one_needs_no_new_step(loop):
    with pytest.raises(RankError, match=r"absent\.pkl"):
        train(loop, "Broken", run="one")
    (unfinished,) = Path(loop.root, "runs/one/checkpoints").glob("*.ckpt")
    with pytest.raises(ConfigurationError, match="ran to its end"):
        open_checkpoint(unfinished).predictor()

    corrected = train(loop, "Broken", code={**CODE, "serve.py": CODE["serve.py"] + "Broken = Model\n"}, run="one")

    assert corrected["checkpoint_uri"] == str(unfinished)
    assert open_checkpoint(corrected).predictor().predict({"shop": "a"})["guess"].tolist() == [2]
