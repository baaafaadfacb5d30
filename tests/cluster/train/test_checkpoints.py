import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.checkpoints.checkpoint import plain_metrics
from airflow_provider_rayxla.errors import ConfigurationError
from tests.support.data import write_files
from tests.support.ranks import USER_CODE, RankError
from tests.user_code import models


def steps(run):
    return sorted(checkpoint.metadata["step"] for checkpoint in run.checkpoints())


def test_after_fsdp_the_file_is_ordinary_and_its_metadata_needs_no_torch(trainings):
    result = trainings("fsdp-4-devices")("models:Regression", model_kwargs={"hidden": 12})

    content = torch.load(result["checkpoint_uri"], weights_only=True)
    assert list(content["state_dict"]) == list(models.Regression().state_dict())
    assert content["optimizer_states"][0]["state"][0]["momentum_buffer"].shape == (12, 4)
    assert models.Regression.load_from_checkpoint(result["checkpoint_uri"]).hparams.hidden == 12
    metadata = open_checkpoint(result).metadata
    wanted = {key: result[key] for key in ("metrics", "step", "epoch", "dataset_uri")}
    assert metadata.items() >= {**wanted, "model": "models:Regression", "model_kwargs": {"hidden": 12}}.items()
    assert (metadata["versions"]["torch"], metadata["airflow"]["run_id"]) == (torch.__version__.split("+")[0], "r")
    script = (
        f"import sys, airflow_provider_rayxla as p; p.open_checkpoint({result['checkpoint_uri']!r}).metadata['sha256']"
    )
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert not {{'torch', 'airflow'}} & set(sys.modules)"], check=True
    )


def test_the_best_the_latest_two_and_the_latest_epochs_end_are_kept_and_nan_is_never_best(trainings):
    train = trainings("cpu-2-workers", monitor="score", metric_mode="min", keep_checkpoints=1, checkpoint_steps=1)

    result = train(
        "odd_models:Scripted",
        run="r",
        model_kwargs={"scores": [None, 2, 1, 3, None, 4]},
        trainer_kwargs={"max_epochs": 3, "val_check_interval": 6},
    )

    assert (result["step"], result["metrics"]) == (18, {"score": 1})
    assert steps(train.run("r")) == [18, 35, 36]
    assert len(list(Path(result["checkpoint_uri"]).parent.iterdir())) == 6
    assert open_checkpoint(result["last_checkpoint_uri"]).metadata["metrics"] == {"score": 4}


def test_checkpoints_by_time_and_a_mistyped_monitor(trainings):
    train = trainings("cpu-2-workers", keep_checkpoints=99)
    train("models:Regression", run="r", checkpoint_seconds=1e-6)

    assert steps(train.run("r")) == list(range(1, 25))
    with pytest.raises(RankError, match="Did you mean 'val_loss'"):
        train("models:Regression", monitor="valloss")


@pytest.mark.parametrize("weights_too", [True, False])
def test_a_loss_that_stays_non_finite_fails_and_such_weights_are_never_saved(trainings, weights_too):
    train = trainings("ddp-1-worker", trainer_kwargs={"max_epochs": 5})

    with pytest.raises(RankError, match="DivergedError: Training diverged"):
        train("odd_models:Diverging", run="r", model_kwargs={"weights_too": weights_too})

    saved = [torch.load(checkpoint.uri)["state_dict"] for checkpoint in train.run("r").checkpoints()]
    assert saved and all(tensor.isfinite().all() for weights in saved for tensor in weights.values())


@pytest.mark.parametrize("shape", ["ddp-1-worker", "ddp-2-workers"])
def test_state_that_cannot_be_saved_fails_before_the_first_step(trainings, shape):
    with pytest.raises(RankError, match=r"ConfigurationError: .*\['kind'\].*pickle fails"):
        trainings(shape)("odd_models:Unsavable")


@pytest.mark.parametrize(("shape", "kind"), [("ddp-2-workers", "file"), ("cpu-2-workers", "sharded")])
def test_objects_are_resumed_and_are_in_the_downloaded_file(trainings, tmp_path, monkeypatch, shape, kind):
    monkeypatch.syspath_prepend(USER_CODE)
    odd, train = import_module("odd_models"), trainings(shape, checkpoint_format=kind)
    train("odd_models:WithObjects", run="r", trainer_kwargs={"max_epochs": 1})

    result = train("odd_models:WithObjects", run="r")

    assert result["resumed_from_step"] == 12 and torch.load(result["checkpoint_uri"], weights_only=True)
    checkpoint = open_checkpoint(result)
    stock = odd.WithObjects.load_from_checkpoint(checkpoint.download(tmp_path), weights_only=False)
    assert [stock.hparams[name] for name in ("kind", "folder", "activation")] == [
        odd.Kind.WIDE,
        Path("data"),
        torch.nn.ReLU,
    ]
    for model in (stock, checkpoint.load_model()):
        assert (model.scaler.calls, model.counts, model.counts["new"]) == (24, {0: 12, 1: 12, "new": 0}, 0)
        assert (model.by_kind[odd.Kind.WIDE].tolist(), model.ones.tolist()) == ([0, 1], [1])


def test_objects_are_not_built_for_other_code_or_in_another_store(trainings, tmp_path):
    train, longer = trainings("cpu-1-worker"), {"trainer_kwargs": {"max_epochs": 3}}
    uri = train("odd_models:WithObjects")["checkpoint_uri"]
    copy = uri.replace(str(tmp_path / "store"), str(shutil.copytree(tmp_path / "store", tmp_path / "other")))
    edited = train.archive(write_files(tmp_path / "edited", {"new.py": ""}))

    assert train("odd_models:WithObjects", resume_from=uri, **longer)["resumed_from_step"] == 24
    for options in ({"resume_from": copy}, {"resume_from": uri, "code_uri": edited}):
        with pytest.raises(RankError, match=r"pickled object at \['state_dict', '_extra_state'\].*warm_start"):
            train("odd_models:WithObjects", **options, **longer)
    assert open_checkpoint(train("odd_models:WithObjects", warm_start=copy)).load_model().scaler.calls == 24


def test_metrics_are_plain_numbers():
    given = {"a": torch.tensor([0.5]), "b": torch.tensor(float("nan")), "c": float("inf"), "d": 2}

    assert plain_metrics(given) == {"a": 0.5, "b": None, "c": None, "d": 2}
    with pytest.raises(ConfigurationError, match=r"'per_class' is a Tensor of shape \(3,\)"):
        plain_metrics({"per_class": torch.zeros(3)})
