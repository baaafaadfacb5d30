"""`script=` in the workers, and its checkpoints in a program of the user's. tests/commands/test_run.py has a DAG."""

import csv
import json
import logging
import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.errors import DataError
from airflow_provider_rayxla.protocol.script_arguments import filled
from tests.support.data import points
from tests.support.datasets import make_dataset
from tests.support.ranks import USER_CODE, RankError
from tests.support.training import Trainings, assert_identical, weights

PROJECT = USER_CODE / "project"
EXAMPLES = Path(__file__).parents[3] / "examples"
CLI = ["train.py", "fit", "--config", "config.yaml", "--data.folder", "{dataset}"]


@pytest.fixture
def script(groups, tmp_path):
    def run(shape, *arguments, folder=PROJECT, **options):
        train = Trainings(tmp_path / "store", groups(shape)[1])
        words = list(arguments) if folder != PROJECT else ["train.py", *map(str, arguments)]
        return train(words[0], code_uri=train.archive(folder), script=words, **options)

    return run


def files(result):
    folder = Path(result["artifacts_uri"])
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def seen(result, name="seen-0.json"):
    return json.loads(files(result)[name].read_text())


def test_one_worker_gives_what_python_train_py_gives_with_its_shuffle_dropout_and_tuner(script, tmp_path):
    laptop = shutil.copytree(PROJECT, tmp_path / "laptop")
    subprocess.run([sys.executable, "train.py", "--then", "tune"], cwd=laptop, check=True, capture_output=True)
    (expected,) = laptop.glob("lightning_logs/version_0/checkpoints/*.ckpt")

    result = script("cpu-1-worker", "--then", "tune")

    assert_identical(weights(result, "checkpoint_uri"), torch.load(expected)["state_dict"])
    assert (result["epoch"], result["metrics"]["score"]) == (1, 1)
    assert "The best checkpoint is the one with the min score" in result["said"]
    written = {path.relative_to(laptop).as_posix() for path in laptop.rglob("*.*") if "pycache" not in str(path)}
    assert set(files(result)) == written - {"train.py", "helpers.py", "downloaded.bin"}


@pytest.mark.parametrize(
    ("shape", "more", "resumed_from"),
    [
        ("ddp-2-workers", ["--root", "out"], 12),
        ("cpu-2-workers", ["--stateful"], 14),
        ("cpu-1-worker", [], 8),
        ("cpu-1-worker", ["--stateful", "--then", "tune"], 14),
    ],
    ids=str,
)
def test_an_interrupted_script_ends_with_the_same_weights_best_file_and_logs(
    script, tmp_path, shape, more, resumed_from
):
    trap = tmp_path / "trap"
    undisturbed = script(shape, *more)

    for step in ("14", "15") if "tune" in more else ("3", "9", "15"):
        # The tuner takes 14 steps of its own.
        trap.write_text(step)
        with pytest.raises(RankError, match="InterruptedError"):
            script(shape, *more, "--trap", trap, run="disturbed", checkpoint_steps=2)
    assert (tmp_path / "store/runs/disturbed/artifacts/epochs.txt").read_text().startswith("0\n")
    trap.unlink()
    resumed = script(shape, *more, "--trap", trap, run="disturbed", checkpoint_steps=2)

    assert resumed["resumed_from_step"] == resumed_from
    assert_identical(weights(resumed), weights(undisturbed))
    assert resumed["step"] == undisturbed["step"]
    assert pytest.approx(seen(resumed)["tested"]) == seen(resumed)["loaded"] == seen(undisturbed)["loaded"]
    assert set(files(resumed)) == set(files(undisturbed))
    assert ("working_dir/started.txt" if "--root" in more else "started.txt") in files(resumed)
    for name in ("epochs.txt", "lightning_logs/version_0/metrics.csv"):
        ours, theirs = (list(csv.reader(files(one)[name].read_text().splitlines())) for one in (resumed, undisturbed))
        assert ours == theirs


def test_a_loaders_generator_and_a_best_file_in_a_folder_named_by_the_time_outlast_a_resume(script, tmp_path):
    arguments, trap = ["cpu-1-worker", "--own-ways", "--root", "out"], tmp_path / "trap"
    undisturbed = script(*arguments)
    trap.write_text("19")
    with pytest.raises(RankError, match="InterruptedError"):
        script(*arguments, "--trap", trap, run="disturbed")

    resumed = script(*arguments, run="disturbed")

    assert_identical(weights(resumed), weights(undisturbed))
    assert seen(resumed)["loaded"] == seen(undisturbed)["loaded"]
    table = "working_dir/lightning_logs/version_0/metrics.csv"
    assert files(resumed)[table].read_text() == files(undisturbed)[table].read_text()


def test_what_follows_fit_finds_the_best_file_on_every_node(script, groups):
    result = script("cpu-2-nodes", "--then", "alone")
    groups("cpu-2-nodes")[1].stop()

    first, second = seen(result), seen(result, "node-1/seen-1.json")
    assert "/node-0/" in first["best_path"] and "/node-1/" in second["best_path"]
    expected = weights(result, "checkpoint_uri")["layers.0.weight"].sum().item()
    assert [first["loaded"], first["tested"], second["loaded"], second["tested"]] == pytest.approx([expected] * 4)
    assert seen(result, "alone.json")["weight_sum"] == pytest.approx(expected)
    assert len([name for name in files(result) if name.endswith(".ckpt")]) == 1
    assert result["said"].count("The script's accelerator=cpu, devices=1 was overridden") == 1


def test_a_script_that_failed_after_fit_is_retried_without_training_again(script):
    with pytest.raises(RankError, match=r"UserCodeError: train\.py exited with code 1\.\nthe export failed"):
        script("cpu-2-workers", "--then", "exit", run="one")

    result = script("cpu-2-workers", "--then", "predict", run="one")

    assert result["resumed_from_step"] == 16
    assert [seen(result, f"predicted-{rank}.json") for rank in range(2)] == [16, 16]
    assert files(result)["epochs.txt"].read_text() == "0\n1\n2\n3\n"
    assert seen(result)["tested"] == pytest.approx(weights(result, "checkpoint_uri")["layers.0.weight"].sum().item())


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--then", "nothing"], r"ConfigurationError: train\.py ended without calling Trainer\.fit"),
        (["--then", "fit"], r"ConfigurationError: train\.py calls Trainer\.fit a second time"),
        (["--hiden", "3"], r"(?s)ConfigurationError: train\.py exited with code 2.*unrecognized arguments: --hiden"),
        (["--scores", "[]"], r"(?s)in validation_step.*IndexError"),
    ],
    ids=["never fits", "fits twice", "wrong argument", "an error that the script swallows"],
)
def test_a_script_that_does_not_fit_once_fails_and_says_why(script, arguments, error):
    with pytest.raises(RankError, match=error):
        script("cpu-1-worker", *arguments)


def test_a_warm_start_and_the_tasks_trainer_kwargs_apply_to_a_script(script):
    first = script("cpu-1-worker")

    warm = script(
        "cpu-1-worker",
        warm_start=first["last_checkpoint_uri"],
        trainer_kwargs={"max_steps": 9, "gradient_clip_val": 1e-12},
    )

    assert warm["progress"]["step"] == 9
    torch.testing.assert_close(weights(warm), weights(first))


def test_placeholders_are_filled_and_the_scripts_own_braces_are_left():
    words = ["{x}.py", "a={x}/b", "${x}", "{epoch}-{x}", "{}"]

    assert filled(words, {"x": "/p"}) == ["{x}.py", "a=/p/b", "${x}", "{epoch}-/p", "{}"]


@pytest.fixture
def process_is_left_as_it_was(tmp_path, monkeypatch):
    """The host program has modules of its own under the archive's names."""
    for name in ("helpers", "waves"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'host'")
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    host = [__import__(name) for name in ("helpers", "waves")]

    def state():
        modules = [sys.modules[name] for name in ("__main__", "helpers", "waves")]
        return (
            Path.cwd(),
            list(sys.argv),
            dict(os.environ),
            list(logging.root.handlers),
            modules,
            torch.get_rng_state().tolist(),
        )

    def check(action):
        # Lightning imports torch-xla, which sets variables.
        import_module("lightning").Trainer(accelerator="cpu", logger=False)
        before = state()
        result = action()
        assert state() == before
        return result

    yield check
    for module in host:
        del sys.modules[module.__name__]


def test_a_scripts_model_loads_with_its_own_classes_and_object_arguments(script, tmp_path, process_is_left_as_it_was):
    from airflow_provider_rayxla.store.backends.base import file_sha256

    table = tmp_path / "table.json"
    table.write_text('{"offset": 5}')
    record = {"uri": str(table), "size": 13, "version": "1", "sha256": file_sha256(table)}
    result = script("cpu-1-worker", "--hidden", 5, "--table", "{t}", object_args={"t": record}, paths={"t": str(table)})

    model = process_is_left_as_it_was(open_checkpoint(result).load_model)

    assert_identical(model.state_dict(), weights(result, "checkpoint_uri"))
    assert model(torch.ones(2, 3)).tolist() == (model.layers(torch.ones(2, 3))[:, 0] + 5).tolist()


def test_a_script_that_now_builds_its_model_from_other_data_is_refused(script, tmp_path):
    table = tmp_path / "live.json"
    table.write_text('{"offset": 0.5}')
    checkpoint = open_checkpoint(script("cpu-1-worker", "--table", table))
    assert checkpoint.load_model().offset == 0.5

    table.write_text('{"offset": 0.7}')

    with pytest.raises(DataError, match="no longer answers as in its training"):
        checkpoint.load_model()


def test_for_an_evaluation_the_script_reads_the_new_rows_beside_those_it_was_trained_on(tmp_path):
    old, new = (make_dataset(tmp_path / "store", train=points(size), test=points(size + 1)) for size in (3, 7))

    folder = new.local_folder(old)

    assert [len(pd.read_parquet(folder / split)) for split in ("train", "test")] == [3, 8]


def test_the_hydra_example_trains_tests_and_loads(script, process_is_left_as_it_was):
    result = script("ddp-2-workers", "train.py", "model.sizes=[2,5]", folder=EXAMPLES / "hydra")

    model = process_is_left_as_it_was(open_checkpoint(result).load_model)

    assert model.layers[0].weight.shape == (5, 2)
    assert_identical(model.state_dict(), weights(result, "checkpoint_uri"))
    assert "model.sizes=[2,5]" in files(result)[".hydra/overrides.yaml"].read_text()
    assert "accelerator=gpu, devices=4 was overridden" in result["said"]


def test_the_lightning_cli_example_trains_resumes_and_predicts(script, tmp_path):
    splits = {"train": points(96), "val": points(20, seed=1)}
    dataset = make_dataset(tmp_path / "store", 50, **splits)
    options = {"folder": EXAMPLES / "lightning_cli", "dataset_uri": dataset.uri}
    undisturbed = script("ddp-2-workers", *CLI, **options)

    script("ddp-2-workers", *CLI, **options, run="one", trainer_kwargs={"max_epochs": 1})
    resumed = script("ddp-2-workers", *CLI, **options, run="one")

    assert (resumed["resumed_from_step"], resumed["step"]) == (3, 9)
    assert_identical(weights(resumed), weights(undisturbed))
    assert resumed["metrics"]["val_loss"] < 0.8 * resumed["progress"]["curves"]["val_loss"][0][1]
    assert "lightning_logs/version_0/config.yaml" in files(resumed)
    assert not [name for name in files(resumed) if "version_1" in name]
    checkpoint, rows = open_checkpoint(resumed), splits["val"]
    by_hand = checkpoint.load_model()({name: torch.tensor(rows[name].to_numpy()) for name in "abcd"})
    predicted = checkpoint.predictor().predict(pd.DataFrame(rows))["prediction"]
    assert predicted.tolist() == pytest.approx(by_hand.tolist(), abs=1e-6)
