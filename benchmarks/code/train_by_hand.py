"""Ray Data feeding Lightning on Ray Train, with our strategy: two shuffled epochs, with checkpoints."""

import sys

import lightning
import ray
from models import Regression
from ray.train import RunConfig, ScalingConfig
from ray.train.lightning import RayTrainReportCallback
from ray.train.torch import TorchTrainer

from airflow_provider_rayxla.xla import RayDDPXLAStrategy, XLAConfig

folder, rows = sys.argv[1], int(sys.argv[2]) // 2


def train():
    def batches(split, **options):
        return ray.train.get_dataset_shard(split).iter_torch_batches(batch_size=rows, device="cpu", **options)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        strategy=RayDDPXLAStrategy(), max_epochs=2, callbacks=[RayTrainReportCallback()], **quiet
    )
    trainer.fit(Regression(), batches("train", local_shuffle_buffer_size=50_000, drop_last=True))


def read(split):
    return ray.data.read_parquet(f"{folder}/split={split}").select_columns(["x"]).materialize()


result = TorchTrainer(
    train,
    datasets={"train": read("train").randomize_block_order()},
    torch_config=XLAConfig(device="xla-cpu"),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=f"{folder}/run"),
).fit()
result.filesystem.copy_file(f"{result.checkpoint.path}/checkpoint.ckpt", f"{folder.removeprefix('s3://')}/model.ckpt")
