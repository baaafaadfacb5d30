"""A Ray Train script without Airflow, as the manual shows it. Its function and model live in `__main__`."""

import json
import sys

import lightning
import ray.train
import torch
from ray.train.lightning import RayTrainReportCallback
from ray.train.torch import TorchTrainer

import airflow_provider_rayxla
from airflow_provider_rayxla.xla import RayDDPXLAStrategy, RayFSDPXLAStrategy, XLAConfig

MADE_IN_THE_DRIVER = RayFSDPXLAStrategy()


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))

    def training_step(self, batch):
        loss = (batch @ self.weight - batch.sum(1)).square().mean()
        self.log("on_xla", float(loss.device.type == "xla"))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def fit(batch_size, **options):
    model = Line()
    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.eye(4).cumsum(0), batch_size=batch_size))
    return model.weight.tolist()


def train_func():
    for strategy in (RayDDPXLAStrategy(), MADE_IN_THE_DRIVER):
        fit(2, strategy=strategy, callbacks=[RayTrainReportCallback()])


if __name__ == "__main__":
    ray.init(runtime_env={"py_modules": [airflow_provider_rayxla]})
    result = TorchTrainer(
        train_func,
        torch_config=XLAConfig(device="xla-cpu", devices_per_worker=2),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=sys.argv[1]),
    ).fit()
    saved = [torch.load(f"{kept.path}/checkpoint.ckpt", weights_only=True) for kept, _ in result.best_checkpoints]
    weights = [content["state_dict"]["weight"].tolist() for content in saved if content["epoch"] == 1]
    print("RESULT", json.dumps({"metrics": result.metrics, "weights": weights}))
