import json
import pickle
import subprocess
import sys
from pathlib import Path

import lightning
import pytest

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.xla import RayDDPXLAStrategy, RayFSDPXLAStrategy, XLAConfig
from tests.strategies import plain_script


def test_a_plain_ray_train_script_trains_and_reports_checkpoints(ray_cluster, tmp_path):
    environment = {**ray_cluster.env, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [ray_cluster.python, plain_script.__file__, tmp_path]

    output = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    assert output.returncode == 0, output.stderr[-5000:]
    result = json.loads(output.stdout.partition("RESULT ")[2].splitlines()[0])
    expected = plain_script.fit(4, accelerator="cpu", devices=1)
    assert result["weights"] == [pytest.approx(expected, abs=1e-5)] * 2
    assert result["metrics"] == {"on_xla": 1, "epoch": 1, "step": 2}


@pytest.mark.parametrize("value", [RayDDPXLAStrategy(), RayFSDPXLAStrategy(), XLAConfig("xla-cpu", 2)])
def test_the_public_classes_survive_pickling(value):
    assert type(pickle.loads(pickle.dumps(value))) is type(value)


def test_a_strategy_outside_a_worker_says_where_it_belongs():
    with pytest.raises(ConfigurationError, match="XLAConfig"):
        lightning.Trainer(strategy=RayDDPXLAStrategy())


@pytest.mark.parametrize(("device", "words"), [("cpu", "TorchConfig"), ("xla_cpu", "Did you mean 'xla-cpu'")])
def test_xla_config_refuses_other_devices(device, words):
    with pytest.raises(ConfigurationError, match=words):
        XLAConfig(device)


def test_the_config_imports_no_torch():
    script = "import sys; from airflow_provider_rayxla.xla import XLAConfig; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
