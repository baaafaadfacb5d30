"""A Lightning job as Ray's guide lays it out, with our strategy, and Ray Data for both splits."""

import json
import sys
import tempfile

import lightning
import numpy as np
import ray
import ray.train
import torch
from models import Regression
from ray.train.torch import TorchTrainer

from airflow_provider_rayxla.xla import RayDDPXLAStrategy, XLAConfig


def train(config):
    def batches(split, **options):
        return ray.train.get_dataset_shard(split).iter_torch_batches(
            batch_size=config["batch"] // 2,
            collate_fn=lambda rows: {"x": torch.tensor(np.stack(rows["x"]))},
            device="cpu",
            **options,
        )

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(strategy=RayDDPXLAStrategy(), max_steps=2, **quiet)
    trainer.fit(Regression(times=config["times"]), batches("train", local_shuffle_buffer_size=50_000), batches("val"))


with tempfile.TemporaryDirectory() as folder:
    TorchTrainer(
        train,
        train_loop_config={"times": sys.argv[1], "batch": int(sys.argv[3])},
        torch_config=XLAConfig(device="xla-cpu"),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=folder),
        datasets={split: ray.data.read_parquet(files) for split, files in json.loads(sys.argv[2]).items()},
    ).fit()
