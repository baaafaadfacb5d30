import importlib.util
import os
import signal
import sys
import time
from pathlib import Path

import lightning
import torch
from torch import nn

MARKUP = "<img src=x onerror=alert(1)>"


class Regression(lightning.LightningModule):
    def __init__(self, scale=None, hidden: int = 8, lr: float = 0.05):
        super().__init__()
        self.save_hyperparameters()
        self.register_buffer("scale", torch.ones(4) if scale is None else torch.tensor(scale), persistent=False)
        self.layers = nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 1))

    def forward(self, x):
        return self.layers(x * self.scale).squeeze(1)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch["x"]), batch["y"])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)


class Observed(Regression):
    """Reports where it ran."""

    def training_step(self, batch):
        loss = self.loss(batch)
        on_xla = all(tensor.device.type == "xla" for tensor in (loss, batch["x"], *self.parameters()))
        self.log("on_xla", float(on_xla))
        self.log("workers", float(self.trainer.world_size))
        self.log("has_airflow", float(importlib.util.find_spec("airflow") is not None))
        return loss


class FailsOnRankOne(Regression):
    def training_step(self, batch, batch_idx):
        note = Path(self.trainer.default_root_dir, "batch.txt")
        if self.global_rank == 0:
            note.write_text(str(batch_idx))
        if self.global_rank == 1 and batch_idx == 2:
            while note.read_text() != "2":
                time.sleep(0.05)
            raise ValueError("this batch is cursed")
        return self.loss(batch)


class HeldAtStepFour(Regression):
    """For as long as the file `gate` exists."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def on_train_batch_start(self, batch, index):
        while self.global_step == 4 and self.gate.exists():
            time.sleep(0.1)


class HangsOnRankOne(Regression):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and batch_idx == 2:
            time.sleep(3600)
        return self.loss(batch)


class Watched(Regression):
    """Trains slowly, until the file `orders` tells it to `die`, `raise` or `stop`. Its texts look like markup."""

    def __init__(self, orders: str):
        super().__init__()
        self.orders = Path(orders)

    def training_step(self, batch):
        time.sleep(0.05)
        order = self.orders.read_text()
        if order == "die":
            self.orders.write_text("train")
            os.kill(os.getpid(), signal.SIGKILL)
        if order == "raise":
            print(f"Step {self.global_step + 1} of epoch {self.current_epoch + 1} fails.")
            raise ValueError(f"the labels are gone {MARKUP}")
        self.trainer.should_stop = order == "stop"
        self.log(MARKUP, batch["y"].mean())
        return self.loss(batch)

    def predict_step(self, batch):
        return self(batch["x"])


class DiesOnce(Regression):
    """In the first step of an evaluation or a prediction, its process gets the signal that the file `fuse` names."""

    def __init__(self, fuse: str):
        super().__init__()
        self.fuse = Path(fuse)

    def _blow(self):
        if self.fuse.exists():
            number = signal.Signals[self.fuse.read_text()]
            self.fuse.unlink()
            os.kill(os.getpid(), number)
            time.sleep(3600)

    def test_step(self, batch):
        self._blow()
        self.log("has_torch_xla", float("torch_xla" in sys.modules))

    def predict_step(self, batch):
        self._blow()
        return self(batch["x"])


class Predicting(Regression):
    def predict_step(self, batch):
        return self(batch["x"])


class EatsMemory(Regression):
    def training_step(self, batch):
        hoard = []
        for _ in range(70):
            hoard.append(torch.ones(50_000_000))
            time.sleep(0.1)
        time.sleep(20)
        return self.loss(batch)


class Points(lightning.LightningDataModule):
    def rows(self):
        x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
        return [{"x": row, "y": row.sum()} for row in x]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows(), batch_size=4, shuffle=True)
