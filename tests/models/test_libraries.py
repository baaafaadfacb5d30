"""Unchanged scripts for three modelling libraries, from training to an exported model, with the real packages."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.checkpoints.reading import read_checkpoint
from tests.support.datasets import make_dataset
from tests.support.interpreters import LIBRARIES
from tests.support.loop import Loop
from tests.support.ranks import USER_CODE, Ranks
from tests.support.training import assert_identical

PROJECT = USER_CODE / "libraries"
SERVICE = """
import json, sys
import pandas as pd
from airflow_provider_rayxla import open_checkpoint
rows, found = pd.read_csv(sys.argv[1]), []
for folder in sys.argv[2:]:
    found.append(open_checkpoint(folder).predictor().predict(rows)["forecast"].tolist())
print(json.dumps(found))
"""


def use_libraries():
    sys.path.append(str(LIBRARIES))


@pytest.fixture(scope="module")
def own_groups(groups):
    """Groups of their own, since the libraries change what they import."""
    started = {}

    def get(shape):
        if shape not in started:
            started[shape] = Ranks(*groups(shape)[1].settings)
            started[shape].run(use_libraries)
        return "ddp", started[shape]

    yield get
    for ranks in started.values():
        ranks.stop()


def write_sales(path):
    days, rng = np.arange(40), np.random.default_rng(0)
    shops = (
        pd.DataFrame({"shop": name, "day": days, "sold": size * (2 + np.sin(days)) + rng.normal(size=40)})
        for name, size in (("north", 10), ("east", 50), ("west", 3))
    )
    pd.concat(shops).assign(season=lambda rows: np.sin(rows.day)).round(3).to_csv(path, index=False)
    return pd.read_csv(path)


def whole_loop(loop, library, shape="cpu-1-worker"):
    """Returns the exported folder, and what the library predicted in the script."""
    sales = write_sales(own := loop.folder / "own.csv")
    write_sales(loop.folder / "rows.csv")
    trained = loop.train(PROJECT, [f"train_{library}.py", own], shape, predictor=f"serve_{library}:Model")
    expected = pd.read_csv(Path(trained["artifacts_uri"], "expected.csv"))["expected"].tolist()
    own.unlink()

    scored = loop.evaluate(trained, dataset=make_dataset(loop.root, 50, test=sales).uri)
    loop.promote(scored, "mae", model_name=library)
    batch = loop.predict(f"{library}@production", source=str(loop.folder / "rows.csv"))

    assert scored["rows"] == 120 and 0 < scored["metrics"]["mae"] < 60
    assert batch["forecast"].tolist() == pytest.approx(expected, rel=1e-4)
    return open_checkpoint(f"{library}@production", store=loop.root).export(loop.folder / library), expected


def test_each_library_gives_its_own_answers_in_a_batch_and_in_a_service(own_groups, tmp_path):
    loop = Loop(own_groups, tmp_path)
    folders, expected = zip(*(whole_loop(loop, name) for name in ("forecasting", "neural", "tabular")), strict=True)
    Path(loop.root).rename(tmp_path / "gone")
    (empty := tmp_path / "service").mkdir()

    command = [sys.executable, "-c", SERVICE, tmp_path / "rows.csv", *folders]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": LIBRARIES}, cwd=empty, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [pytest.approx(one, rel=1e-4) for one in expected]
    assert "neuralforecast==3.3.0\n" in (folders[1] / "requirements.txt").read_text()
    assert not list(empty.iterdir())


@pytest.mark.long
@pytest.mark.parametrize("library", ["forecasting", "neural", "tabular"])
def test_each_library_trains_on_xla(own_groups, tmp_path, library):
    whole_loop(Loop(own_groups, tmp_path), library, "ddp-1-worker")


def test_a_run_whose_checkpoint_holds_a_normalizer_and_a_loss_is_resumed_exactly(own_groups, tmp_path):
    loop, script = Loop(own_groups, tmp_path), ["train_forecasting.py", tmp_path / "own.csv"]
    write_sales(script[1])
    undisturbed = loop.train(PROJECT, script)

    loop.train(PROJECT, script, run="one", trainer_kwargs={"max_epochs": 1})
    resumed = loop.train(PROJECT, script, run="one")

    assert resumed["resumed_from_step"] == 3
    assert_identical(
        *(read_checkpoint(Path(one["checkpoint_uri"]), "")["state_dict"] for one in (resumed, undisturbed))
    )
    assert loop.evaluate(resumed, split="val")["metrics"]["test_loss"] == pytest.approx(resumed["metrics"]["val_loss"])
