"""A Lightning job as Ray's guide lays it out, with our strategy."""

import sys
import tempfile

import lightning
from models import Tiny
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from airflow_provider_rayxla.xla import RayDDPXLAStrategy, XLAConfig


def train(config):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(strategy=RayDDPXLAStrategy(), max_steps=2, **quiet).fit(Tiny(times=config["times"]))


with tempfile.TemporaryDirectory() as folder:
    TorchTrainer(
        train,
        train_loop_config={"times": sys.argv[1]},
        torch_config=XLAConfig(device="xla-cpu"),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=folder),
    ).fit()
