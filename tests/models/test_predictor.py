import gc
import json
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from lightning.pytorch.accelerators import XLAAccelerator

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.commands.cli import main
from airflow_provider_rayxla.errors import ConfigurationError, DataError
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.models.measured import Measured
from airflow_provider_rayxla.store.models.promotion import Rules, promote

HOOKS = """
    def setup(self, stage):
        self.add = float(stage == "predict" and self.trainer.predicting)
        self.drawn = torch.rand(1)
    def on_predict_start(self):
        self.add += 10
    def on_before_batch_transfer(self, batch, index):
        return {"x": batch["x"].float() * 2}
    def on_after_batch_transfer(self, batch, index):
        return {"x": batch["x"] + (0 if self.trainer.training or self.training or torch.is_grad_enabled() else 100)}
"""
# The model keeps its batch on itself while it lets other threads run.
SLOW = """
    def slow(self, x):
        import time, helper
        self.x = x
        time.sleep(0.001)
        return self.x * helper.BY
"""


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture
def source(raw):
    return raw("t.csv", b"a,b\n1,2\n3,4\n")


def promoted(models, checkpoint):
    alias = Alias(models.dataset.store, "m", "production")
    measured = Measured(checkpoint.uri, {"score": len(alias.history())}, "d", "val")
    alias.append(lambda history: promote(history, measured, None, Rules("score", "max"))[0])


def test_rows_may_be_a_frame_a_table_dicts_or_columns(models, source):
    predictor = models.train(source, "{'x': f.a * 10 + f.b}").predictor()
    rows = pd.DataFrame({"a": [1, 3], "b": [2, 4]}, index=[9, 9])

    for given in (
        rows,
        rows.set_index("a"),
        pa.table(rows.to_dict("list")),
        rows.to_dict("records"),
        rows.to_dict("list"),
    ):
        pd.testing.assert_frame_equal(predictor.predict(given), pd.DataFrame({"prediction": [12, 34]}))
    assert predictor.predict({"a": 1, "b": 2}).prediction.tolist() == [12]
    assert predictor.predict([]).empty and predictor.predict(rows[:0]).empty
    with pytest.raises(DataError, match="rows is a ndarray, but must be a DataFrame"):
        predictor.predict(np.ones((2, 2)))


def test_a_transform_that_changes_its_batch_leaves_the_callers_rows_alone(models, source):
    predictor = models.train(source, "f.__setitem__('a', f.a * 2) or {'x': f.pop('a')}").predictor()
    rows = pd.DataFrame({"a": [1], "b": [2]})

    assert [predictor.predict(rows).prediction[0] for _ in range(3)] == [2, 2, 2]
    assert rows.to_dict("list") == {"a": [1], "b": [2]}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_the_model_is_called_as_lightning_calls_it(models, source, precision):
    product = "batch['x'][:, None] @ torch.full((1, 1), 1.001, dtype=batch['x'].dtype)"
    step = f"({product})[:, 0].double() + self.add + self.drawn"
    record = {"trainer_kwargs": {"precision": precision}}
    checkpoint = models.train(source, "{'x': f.a}", step, HOOKS, record=record)
    trainer = lightning.Trainer(accelerator="cpu", precision=precision, logger=False, enable_progress_bar=False)
    model = checkpoint.load_model()
    torch.manual_seed(0)
    (expected,) = trainer.predict(model, iter([{"x": torch.tensor([1, 3])}]))
    before, seed = torch.get_rng_state(), os.environ.get("PL_GLOBAL_SEED")

    result = checkpoint.predictor().predict({"a": [1, 3], "b": [2, 4]})

    assert result.prediction.tolist() == expected.tolist() and expected[0] > 113
    assert torch.equal(before, torch.get_rng_state()) and os.environ.get("PL_GLOBAL_SEED") == seed


def test_collate_gets_batches_of_the_trained_size_and_data_files_are_found(models, source):
    files = {
        "c.py": "def collate(columns, *, training, rng):\n    return {'x': [len(columns['x'])] * len(columns['x'])}"
    }
    files["offset.txt"] = "5"
    record = {"collate": "c:collate", "global_batch_size": 2}
    step = "[size + int(open('offset.txt').read()) for size in batch['x']]"
    checkpoint = models.train(source, "{'x': f.a + int(open('offset.txt').read())}", step, files=files, record=record)
    rows, here = pd.DataFrame({"a": [1, 2, 3], "b": 0}), os.getcwd()  # noqa: PTH109

    assert checkpoint.predictor().predict(rows).prediction.tolist() == [7, 7, 6]
    assert checkpoint.predictor(batch_size=3).predict(rows).prediction.tolist() == [8, 8, 8]
    assert os.getcwd() == here  # noqa: PTH109


def test_two_models_with_the_same_module_names_serve_many_threads(models, source):
    predictors = [
        models.train(
            source, f"{{'x': f.a + {by}}}", "self.slow(batch['x'])", SLOW, {"helper.py": f"BY = {by}"}
        ).predictor()
        for by in (1, 10)
    ]

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda n: predictors[n % 2].predict({"a": n, "b": 0}).prediction[0], range(100)))

    assert found == [(n + 10) * 10 if n % 2 else n + 1 for n in range(100)]


def test_the_transforms_variables_must_be_set_and_a_secret_may_be_another(models, source, monkeypatch):
    variables = {"env_vars": {"SCALE": "2", "API_KEY": "the-old-token"}}
    checkpoint = models.train(source, "{'x': f.a}", runtime_env=variables, record={})
    monkeypatch.setenv("API_KEY", "the-new-token")
    monkeypatch.setenv("SCALE", "3")

    with pytest.raises(ConfigurationError, match="variable SCALE"):
        checkpoint.predictor()
    monkeypatch.setenv("SCALE", "2")
    assert checkpoint.predictor().predict({"a": 1, "b": 0}).prediction.tolist() == [1]


def test_an_alias_is_resolved_once_and_is_listed_as_json(models, source, store, capsys):
    first, second = (models.train(source, f"{{'x': f.a * {by}}}") for by in (1, 2))
    promoted(models, first)
    opened = open_checkpoint("m@production", store=store)
    promoted(models, second)
    capsys.readouterr()

    assert (opened.uri, open_checkpoint("m@production", store=store).uri) == (first.uri, second.uri)
    assert main(["models", "--store", store, "--aws-conn-id", "None", "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    assert (listed["model_name"], listed["version"], listed["checkpoint_uri"]) == ("m", 2, second.uri)
    assert [entry["checkpoint_uri"] for entry in listed["history"]] == [second.uri, first.uri]
    with pytest.raises(ConfigurationError, match="Did you mean 'm@production'"):
        open_checkpoint("m@prod", store=store)
    with pytest.raises(ConfigurationError, match="is an alias"):
        open_checkpoint("m@production")


def test_building_the_trainer_does_not_look_for_accelerators(models, source):
    """Where torch-xla is installed, Lightning's look for TPUs would ask a cloud's metadata host."""
    checkpoint = models.train(source, "{'x': f.a}")

    with mock.patch.object(XLAAccelerator, "is_available", return_value=False) as counted:
        checkpoint.predictor()
        ours = counted.call_count
        lightning.Trainer(accelerator="cpu", logger=False)

    assert ours == 0 < counted.call_count


def test_a_variable_that_the_models_module_sets_stays_set(models, source, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    more = "import os\nos.environ.setdefault('MY_SCALE', '10')"

    predictor = models.train(source, "{'x': f.a}", "batch['x'] * int(os.environ['MY_SCALE'])", more).predictor()

    assert predictor.predict({"a": 1, "b": 0}).prediction.tolist() == [10]


def test_a_frames_layout_in_memory_changes_no_bit(models):
    values = np.random.default_rng(0).normal(size=(200, 30))
    rows = pd.DataFrame(values, columns=[f"f{n}" for n in range(30)], copy=False)
    checkpoint = models.train(rows, "{'x': f.to_numpy().sum(axis=1)}")
    predictor = checkpoint.predictor()

    for _ in range(2):
        assert predictor.predict(rows).prediction.tolist() == models.dataset.to_arrow()["x"].to_pylist()


@pytest.mark.parametrize(
    "rows",
    [
        [{"a": "cut \ud83d", "b": 2}],
        {"a": [1, "\ud83d"], "b": [2, 2]},
        {"a": 1, "b": 2, "\ud83d": 3},
        pd.DataFrame({"a": pd.Series(["\ud83d"], dtype=object), "b": [2]}),
    ],
)
def test_half_of_a_surrogate_pair_is_a_data_error(models, source, rows):
    predictor = models.train(source, "{'x': f.a * 10 + f.b}").predictor()

    with pytest.raises(DataError, match="only half of a character") as raised:
        predictor.predict(rows)

    assert "\\ud83d" in raised.value.message


def test_a_dropped_predictor_frees_its_model_modules_and_descriptors(models, source):
    def loaded():
        modules = {name for name in sys.modules if ".archived_code.code_" in name}
        return modules, {path.resolve() for path in Path("/dev/fd").iterdir() if "/code/" in str(path.resolve())}

    checkpoints = [models.train(source, f"{{'x': f.a * {n}}}") for n in (11, 12, 13)]
    gc.disable()
    try:
        before, twin = loaded(), checkpoints[2].predictor()
        for checkpoint in checkpoints:
            predictor = checkpoint.predictor()
            model = weakref.ref(predictor._score.step.args[0].model)
            del predictor
            assert model() is None
        assert twin.predict({"a": 1, "b": 2})["prediction"].tolist() == [13]
        modules, folders = loaded()
        del twin
        assert modules - before[0] and folders - loaded()[1]
        assert loaded()[0] <= before[0] and loaded()[1] <= before[1]
    finally:
        gc.enable()


FORKING = """
import os, signal, sys, torch
from airflow_provider_rayxla import open_checkpoint
torch.set_num_threads(2)
predictor, rows = open_checkpoint(sys.argv[1]).predictor(), [{"a": 1, "b": 2}] * 200
expected = predictor.predict(rows)
if not os.fork():
    signal.alarm(60)
    os._exit(int(not predictor.predict(rows).equals(expected)))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_that_is_forked_after_loading_predicts(models, source):
    wide = '(batch["x"][:, None] * torch.ones(4096)).relu().sum(1)'

    subprocess.run([sys.executable, "-c", FORKING, models.train(source, "{'x': f.a}", wide).uri], check=True)
