"""An exported folder predicts with no store, sources or network."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.commands import cli
from airflow_provider_rayxla.errors import ConfigurationError
from tests.support import checkpoints
from tests.support.data import points, write_files
from tests.support.datasets import make_dataset
from tests.support.interpreters import AIRFLOW, LIBRARIES, THIS_PACKAGE, UNUSED_BUT_IMPORTED, python_without
from tests.support.loop import Loop

pytestmark = pytest.mark.directory_store
ROOT = Path(__file__).parents[2]
FIT = "def fit(rows):\n    return {'mean': float(rows.to_pandas().a.mean())}\n"
ROWS = [{"a": 1.0, "b": 2.0}, {"a": 5.0, "b": 0.0}]


@pytest.fixture
def promoted(models, raw):
    source = raw("rows.csv", points(20)[["a", "b"]].assign(a=3.0))
    checkpoint = models.train(source, "{'x': f.a - state['mean']}", files={"f.py": FIT}, fit="f:fit")
    checkpoints.promote(models.dataset.store, checkpoint.uri)
    return models.dataset.store.root


def test_the_command_writes_a_folder_that_predicts_after_it_was_moved_and_its_store_removed(promoted, tmp_path):
    assert (
        cli.main(["export", "m@production:1", str(tmp_path / "out"), "--store", promoted, "--aws-conn-id", "None"]) == 0
    )
    shutil.rmtree(promoted)

    moved = (tmp_path / "out").rename(tmp_path / "elsewhere")

    assert open_checkpoint(moved).predictor().predict(ROWS)["prediction"].tolist() == [-2, 2]
    assert re.search(r"^pandas==\d", (moved / "requirements.txt").read_text(), re.MULTILINE)


def test_a_failed_export_leaves_nothing_and_no_folder_is_overwritten(promoted, tmp_path):
    champion, parent = open_checkpoint("m@production", store=promoted), tmp_path / "exports"
    taken = write_files(parent / "taken", {"notes.txt": "mine"})

    with pytest.raises(ConfigurationError, match="not an empty folder"):
        champion.export(taken)
    with pytest.raises(ConfigurationError, match="not an exported model"):
        open_checkpoint(taken)
    shutil.rmtree(Path(promoted, "states"))
    with pytest.raises(Exception, match="which is gone"):
        champion.export(parent / "new")

    assert [path.name for path in parent.rglob("*")] == ["taken", "notes.txt"]


@pytest.mark.slow
def test_mlflow_loads_it_where_neither_this_package_nor_airflow_ray_or_boto3_is_installed(promoted, tmp_path):
    folder = open_checkpoint("m@production", store=promoted).export(tmp_path / "out")
    shutil.rmtree(promoted)
    python = python_without(
        tmp_path / "bare", *AIRFLOW, *THIS_PACKAGE, *UNUSED_BUT_IMPORTED, "ray*", "torch_xla*", "boto*"
    )
    script = "import mlflow, sys, pandas as pd\n"
    script += f"print(mlflow.pyfunc.load_model(sys.argv[1]).predict(pd.DataFrame({ROWS}))['prediction'].tolist())"
    variables = {**os.environ, "PYTHONPATH": LIBRARIES, "MLFLOW_DISABLE_TELEMETRY": "true"}

    done = subprocess.run([python, "-c", script, folder], env=variables, cwd=tmp_path, capture_output=True, text=True)

    assert done.stdout == "[-2.0, 2.0]\n", done.stderr


def test_a_sharded_script_takes_its_dataset_along_and_converts_to_onnx_and_torch_export(groups, tmp_path):
    loop, rows = Loop(groups, tmp_path), points(40)
    dataset = make_dataset(loop.root, train=rows, val=rows)
    script = ["train.py", "fit", "--config", "config.yaml", "--data.folder", "{dataset}"]
    trained = loop.train(ROOT / "examples/lightning_cli", script, dataset_uri=dataset.uri, checkpoint_format="sharded")
    expected = open_checkpoint(trained).predictor().predict(rows)["prediction"].tolist()
    folder = open_checkpoint(trained).export(tmp_path / "out")
    shutil.rmtree(loop.root)
    rows[list("abcd")].to_parquet(tmp_path / "batch.parquet")

    assert open_checkpoint(folder).predictor().predict(rows)["prediction"].tolist() == expected
    run = f"""
import json, runpy, sys, onnxruntime, pandas as pd, torch
sys.argv = ["convert.py", "out", "batch.parquet"]
runpy.run_path({str(ROOT / "examples/convert.py")!r}, run_name="__main__")
batch = {{name: values.to_numpy()[:7].copy() for name, values in pd.read_parquet("batch.parquet").items()}}
by_torch = torch.export.load("model.pt2").module()({{name: torch.tensor(one) for name, one in batch.items()}})
print(json.dumps([by_torch.tolist(), onnxruntime.InferenceSession("model.onnx").run(None, batch)[0].tolist()]))
"""
    variables = {**os.environ, "PYTHONPATH": LIBRARIES}
    done = subprocess.run([sys.executable, "-c", run], env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [pytest.approx(expected[:7], abs=1e-5)] * 2
