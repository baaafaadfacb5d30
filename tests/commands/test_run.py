"""`rayxla run`, as a user starts it: from a shell that holds their real settings."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

from airflow_provider_rayxla import RayPreprocessOperator, RayXLAPredictOperator, RayXLATrainOperator, open_checkpoint
from airflow_provider_rayxla.commands.cli import main
from airflow_provider_rayxla.commands.overrides import Overrides
from airflow_provider_rayxla.local import flights
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support.data import points, write_files
from tests.support.interpreters import LIBRARIES

EXAMPLE = Path(__file__).parents[2] / "examples" / "retrain_with_script.py"
BROKEN = {
    "code/model.py": """import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def train_dataloader(self):
        return [torch.ones(4, 2)]
    def training_step(self, batch):
        return self.layer(batch).no_such_method()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
""",
    "dag.py": """from pathlib import Path
from airflow.sdk import DAG, task
from airflow.providers.standard.operators.bash import BashOperator
from airflow_provider_rayxla import RayPreprocessOperator, RayXLATrainOperator
HERE = Path(__file__).parent
real = {"store": str(HERE / "real-store"), "ray_conn_id": "production", "aws_conn_id": "production"}
alarm = {"retries": 3, "on_failure_callback": lambda context: (HERE / "paged").touch()}
with DAG("broken", default_args={**real, **alarm}):
    task(lambda: 1 / 0, task_id="own")()
    RayPreprocessOperator(task_id="prepare", source="s3://raw/rows/")
    BashOperator(task_id="export", bash_command=f"touch {HERE}/exported") >> RayXLATrainOperator.partial(
        task_id="train", model="model:Model", working_dir="code", device="tpu", num_workers=8, deferrable=True,
        scaling_kwargs={"topology": "{{ var.value.topology }}"}, runtime_env={"image_uri": "ours:latest"},
    ).expand(seed=[1])
""",
}


@pytest.fixture
def run(tmp_path):
    """The user's real cluster and S3 endpoint are a socket that must never be called."""
    with socket.create_server(("127.0.0.1", 0)) as real:
        url = f"http://127.0.0.1:{real.getsockname()[1]}"
        settings = {"AIRFLOW__RAYXLA__STORE": "s3://real/store", "AWS_ENDPOINT_URL": url, "RAY_ADDRESS": url}
        settings |= {f"AIRFLOW_CONN_{name}": url for name in ("RAY_DEFAULT", "PRODUCTION", "AWS_DEFAULT")}

        def start(*arguments):
            command = [Path(sys.executable).with_name("rayxla"), "run", *arguments, "--store", "trial"]
            done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
            return done.returncode, done.stdout + done.stderr

        yield start
        real.setblocking(False)
        with pytest.raises(BlockingIOError):
            real.accept()


@pytest.mark.services
def test_a_dag_for_tpus_and_s3_trains_its_script_evaluates_and_promotes_here(run, tmp_path):
    points(200).to_csv(tmp_path / "sample.csv", index=False)
    script = shutil.copytree(EXAMPLE.with_name("lightning_cli"), tmp_path / "lightning_cli") / "train.py"
    script.write_text(f"{script.read_text()}    print('The script has ended.')\n")

    code, output = run(shutil.copy(EXAMPLE, tmp_path), "--source", "sample.csv", "--max-steps", "3")

    assert code == 0, output
    assert output.count("The script has ended.") == 1
    assert all(f"{task}: success" in output for task in ("prepare", "train", "evaluate", "promote"))
    record = open_checkpoint("prices@production", store=tmp_path / "trial").record
    assert (record.workers.device, record.monitor) == ("xla-cpu", "val_loss")
    assert record.step == 3 and "val_loss" in record.metrics
    assert "'test_loss': " in output


@pytest.mark.services
@pytest.mark.long
def test_a_dag_that_creates_its_cluster_runs_on_the_local_one(run, tmp_path, s3):
    flights.upload(s3)
    (tmp_path / "sample.csv").write_bytes(Storage(s3.client).read("s3://raw/flights/2013-02.csv"))

    code, output = run(flights.examples_folder() / "retrain_on_tpu.py", "--source", "sample.csv", "--max-steps", "3")

    assert code == 0, output
    assert "create_cluster: left out" in output and "delete_cluster: left out" in output
    assert open_checkpoint("delay_tpu@production", store=tmp_path / "trial").record.step == 3


@pytest.mark.services
@pytest.mark.long
def test_an_error_shows_with_the_users_line_and_nothing_real_is_touched(run, tmp_path):
    write_files(tmp_path, BROKEN)

    code, output = run("dag.py", "--device", "cpu", "--skip", "export")

    assert code == 1, output
    end = output[output.index("export: left out") :]
    assert 'File "model.py", line 9, in training_step' in end and "no_such_method" in end
    assert "own failed with ZeroDivisionError" in end and 'dag.py", line 9' in end
    assert "give a local sample with --source" in end
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"code", "dag.py", "trial"}
    assert len(list(tmp_path.glob("trial/jobs/*"))) == 1


@pytest.mark.long
@pytest.mark.services
def test_ctrl_c_ends_the_whole_run_and_its_ray(tmp_path):
    dag = """import time
from airflow.sdk import DAG, task
with DAG("slow"):
    for name in "ab":
        task(lambda: time.sleep(600), task_id=name)()
"""
    write_files(tmp_path, {"dag.py": dag})
    command = [Path(sys.executable).with_name("rayxla"), "run", "dag.py", "--store", "trial"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        next(line for line in process.stdout if "] Task " in line)
        children = psutil.Process(process.pid).children(recursive=True)

        process.send_signal(signal.SIGINT)

        assert (process.stdout.read(), process.wait()) == ("Stopped.\n", 130)
    assert children and not [one for one in psutil.wait_procs(children, 30)[1] if one.status() != "zombie"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "There is no file missing.py"),
        ([EXAMPLE, "--source", "nothing.csv"], "where this machine has no file"),
        ([EXAMPLE, "--device", "tpuu"], "Did you mean 'tpu'"),
        ([EXAMPLE, "--store", "s3://mlops/store"], "must be a folder on this machine"),
        ([EXAMPLE, "--max-steps", "0"], "at least 1"),
    ],
)
def test_wrong_options_are_refused_before_anything_starts(capsys, monkeypatch, arguments, words):
    monkeypatch.setattr("signal.signal", lambda *args: None)

    assert main(["run", *map(str, arguments)]) == 2
    assert words in capsys.readouterr().err


def localized(operator, **overrides):
    overrides = Overrides(Path("/trial"), "xla-cpu", **overrides)
    overrides.before_rendering(operator)
    overrides.after_rendering(operator)
    return operator


def test_samples_stand_in_by_task_and_by_split(tmp_path):
    write_files(tmp_path, {"train/a.csv": "", "val.csv": ""})
    by_split = {"train": "s3://raw/train/", "val": "s3://raw/val/"}
    sources = {None: tmp_path, "predict": Path("/new.csv")}
    predict = RayXLAPredictOperator(
        task_id="predict", checkpoint="m@p", device="gpu", source="s3://raw/new/", output_prefix="s3://out/"
    )

    prepare = localized(RayPreprocessOperator(task_id="prepare", source=by_split), sources=sources)

    assert prepare.source == {"train": str(tmp_path / "train"), "val": str(tmp_path / "val.csv")}
    assert localized(predict, sources=sources).source == "/new.csv"
    assert (predict.output_prefix, predict.device, predict.store) == (None, "cpu", "/trial")
    with pytest.raises(ConfigurationError, match="has none named 'test'"):
        localized(RayPreprocessOperator(task_id="other", source={"test": "s3://raw/test/"}), sources=sources)


@pytest.mark.parametrize(("history", "kept"), [("/data/flown/", "/data/flown/"), (["s3://raw/flown/"], [])])
def test_a_sample_keeps_a_local_history_and_says_when_it_has_none(capsys, history, kept):
    predict = RayXLAPredictOperator(task_id="p", checkpoint="m@p", device="cpu", source="s3://raw/", history=history)

    assert localized(predict, sources={None: Path("/new.csv")}).history == kept
    assert ("gets no history" in capsys.readouterr().out) == (not kept)


def test_a_store_may_be_a_relative_folder_and_a_missing_export_is_called_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    assert main(["export", "delay@production", "model", "--store", "trial", "--aws-conn-id", "None"]) == 1
    assert str(tmp_path / "trial") in capsys.readouterr().err
    with pytest.raises(ConfigurationError, match=f"no exported model 'model' in {tmp_path}"):
        open_checkpoint("model")


@pytest.mark.parametrize(("install", "kept"), [(False, {"env_vars"}), (True, {"env_vars", "pip"})])
def test_packages_are_installed_only_on_request(install, kept):
    runtime_env = {"pip": ["torch_xla[tpu]"], "env_vars": {"A": "1"}, "image_uri": "ours:latest"}
    train = RayXLATrainOperator(task_id="t", model="m:M", device="neuron", runtime_env=runtime_env)

    assert set(localized(train, install=install).runtime_env) == kept


@pytest.mark.long
@pytest.mark.services
def test_a_library_model_with_a_predictor_class_goes_through_a_whole_dag(run, tmp_path):
    from tests.models.test_libraries import PROJECT, write_sales

    write_sales(sales := tmp_path / "sales.csv")
    dag = f"""from airflow.sdk import DAG
import airflow_provider_rayxla as x
shared = dict(working_dir="{PROJECT}", device="tpu", runtime_env=dict(env_vars=dict(PYTHONPATH="{LIBRARIES}")))
with DAG("sales", default_args=shared):
    data = x.RayPreprocessOperator(task_id="data", source=dict(test="{sales}")).output
    script = dict(script=["train_neural.py", "{{sales}}"], object_args=dict(sales="{sales}"))
    trained = x.RayXLATrainOperator(task_id="train", predictor="serve_neural:Model", **script).output
    given = dict(checkpoint=trained, baseline=trained, dataset=data, resample_by="shop")
    scores = x.RayXLAEvaluateOperator(task_id="score", **given).output
    promote = x.PromoteCheckpointOperator(task_id="promote", candidate=scores, model_name="sales", metric="mae")
    promote >> x.RayXLAPredictOperator(task_id="predict", checkpoint="sales@production", source="{sales}")
"""

    status, output = run(write_files(tmp_path, {"dag.py": dag}) / "dag.py")

    assert status == 0, output
    (expected,), (found,) = (
        tmp_path.glob(name) for name in ("trial/runs/*/artifacts/expected.csv", "trial/predictions/*")
    )
    assert pd.read_parquet(found).forecast.tolist() == pytest.approx(pd.read_csv(expected).expected.tolist(), rel=1e-4)
