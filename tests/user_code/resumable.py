"""Models and data whose result depends on everything that a resume must restore."""

import os
import random
import time
from pathlib import Path

import lightning
import numpy as np
import torch
from torch import nn
from torchmetrics import MeanSquaredError


class InterruptedError(Exception):
    pass


class Sensitive(lightning.LightningModule):
    """`trap` names a file that holds a step and what rank `world_size - 1` does on reaching it. It springs once."""

    def __init__(self, trap=None):
        super().__init__()
        self.trap = trap and Path(trap)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))
        self.error = MeanSquaredError()

    def forward(self, x):
        return self.layers(x).squeeze(1)

    def on_train_batch_start(self, batch, index):
        if not self.trap or not self.trap.exists():
            return
        step, action = self.trap.read_text().split()
        if action == "raise" and self.global_step == int(step):
            raise InterruptedError
        if action == "wait" and self.global_step == int(step) and self.global_rank == self.trainer.world_size - 1:
            self.trap.unlink()
            self.trap.with_suffix(".pid").write_text(f"{os.getpid()}\n")
            time.sleep(3600)

    def training_step(self, batch):
        noise = 0.01 * (random.random() + np.random.rand() + torch.rand(()).item())
        output = self(batch["x"] + noise)
        loss = nn.functional.mse_loss(output, batch["y"])
        self.error.update(output.detach(), batch["y"])
        self.log("train_error", self.error, on_step=False, on_epoch=True)
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch["x"]), batch["y"]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        each_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98), "interval": "step"}
        # With this threshold no epoch counts as better, so the rate halves after each one.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.999)
        return [optimizer], [each_step, {"scheduler": plateau, "monitor": "train_loss"}]


class Drilled(Sensitive):
    """Slow enough to be hit between steps. Rank 0 notes in the file `steps` which job took each batch."""

    def __init__(self, steps):
        super().__init__()
        self.steps = Path(steps)

    def on_train_batch_start(self, batch, index):
        import ray

        time.sleep(0.06)
        if self.global_rank == 0:
            context = ray.get_runtime_context()
            with self.steps.open("a") as file:
                print(f"{context.get_job_id()}@{context.get_node_id()}", file=file)


def jitter(columns, *, training, rng):
    noise = rng.normal(0, 0.05 * training, columns["x"].shape).astype(np.float32)
    return {"x": torch.from_numpy(columns["x"] + noise), "y": torch.from_numpy(columns["y"])}


class Shuffled(lightning.LightningDataModule):
    def __init__(self, stateful: bool = False):
        super().__init__()
        self.stateful = stateful

    def train_dataloader(self):
        x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
        rows = [{"x": row, "y": row.sum()} for row in x]
        if not self.stateful:
            return torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True)
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(rows, batch_size=4, shuffle=True)


class LoadedLate(lightning.Callback):
    """Makes the strategy load a checkpoint after `on_fit_start`, as PyTorch's FSDP does."""

    def setup(self, trainer, module, stage):
        kind = type(trainer.strategy)
        trainer.strategy.__class__ = type(kind.__name__, (kind,), {"restore_checkpoint_after_setup": True})


def slowly(columns, *, training, rng):
    time.sleep(0.25 * training)
    return jitter(columns, training=training, rng=rng)
