"""The model that a check trains, and the reference result from plain PyTorch in one process."""

import time

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from airflow_provider_rayxla.checkpoints.checkpoint import METADATA_SUFFIX
from airflow_provider_rayxla.cluster.check.training import BATCHES, EPOCHS, FAILING_STEP, SAVED_STEP, WIDTH
from airflow_provider_rayxla.protocol.check import ON_PURPOSE
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset

_UPLOAD_SECONDS = 60


class Model(LightningModule):
    """It has no matrix product, which accelerators round to bf16 by default. Any real difference is then a fault."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, WIDTH))

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of each row."""
        return (rows * self.weight - rows.sign()).square().sum(1)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.forward(batch["x"]).mean()

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        losses = self.forward(batch["x"])
        self.log("val_loss", losses.mean())
        self.log("val_rows", torch.ones_like(losses).sum(), reduce_fx="sum")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Fault(Callback):
    """Raises in the middle of a step on one rank, while the others wait for its gradients."""

    def __init__(self, rank: int, run_uri: str, raised_uri: str) -> None:
        self.rank, self.run_uri, self.raised_uri = rank, run_uri, raised_uri

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if trainer.global_rank != self.rank or trainer.global_step != FAILING_STEP:
            return
        storage, deadline = Storage(), time.monotonic() + _UPLOAD_SECONDS
        while not self._is_saved(storage) and time.monotonic() < deadline:
            time.sleep(0.1)
        storage.write(self.raised_uri, b"")
        raise RuntimeError(ON_PURPOSE)

    def _is_saved(self, storage: Storage) -> bool:
        entries = storage.list(f"{self.run_uri}/checkpoints/")
        return any(f"-step-{SAVED_STEP}." in one.uri and one.uri.endswith(METADATA_SUFFIX) for one in entries)


def _rows(dataset: Dataset, split: str) -> Tensor:
    return torch.tensor(np.stack(dataset.to_arrow(split)["x"].to_numpy()))


def reference(dataset: Dataset) -> tuple[Tensor, float]:
    """The trained weight and its validation loss, without Lightning's loops, the feed or the device."""
    model = Model()
    optimizer = model.configure_optimizers()
    for batch in _rows(dataset, "train").chunk(BATCHES) * EPOCHS:
        optimizer.zero_grad()
        model.training_step({"x": batch}).backward()
        optimizer.step()
    return model.weight.detach(), model.forward(_rows(dataset, "val")).mean().item()
