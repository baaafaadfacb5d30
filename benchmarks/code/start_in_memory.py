"""A plain `TorchTrainer` job whose workers make their rows in memory, with our strategy."""

import sys
import tempfile

import lightning
import ray.train
import torch
from models import Regression
from ray.train.torch import TorchTrainer

from airflow_provider_rayxla.xla import RayDDPXLAStrategy, XLAConfig


def train(config):
    def batches(rows):
        return torch.utils.data.DataLoader([{"x": row} for row in torch.rand(rows, 64)], config["batch"] // 2)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(strategy=RayDDPXLAStrategy(), max_steps=2, **quiet)
    trainer.fit(Regression(times=config["times"]), batches(config["rows"]), batches(config["rows"] // 10))


with tempfile.TemporaryDirectory() as folder:
    TorchTrainer(
        train,
        train_loop_config={"times": sys.argv[1], "rows": int(sys.argv[2]), "batch": int(sys.argv[3])},
        torch_config=XLAConfig(device="xla-cpu"),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=folder),
    ).fit()
