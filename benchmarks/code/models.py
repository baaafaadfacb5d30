import json
import os
import time
from itertools import pairwise
from pathlib import Path

import lightning
import torch
from torchmetrics.classification import BinaryAUROC


class Lookup(lightning.LightningModule):
    """Reads all of its table, and then holds a training step open while the node's memory is measured."""

    def __init__(self, table, gate):
        super().__init__()
        self.save_hyperparameters()
        self.head = torch.nn.Linear(64, 1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.tensor(self.hparams.table[:4]).repeat(4, 1), batch_size=2)

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            assert self.hparams.table.min() == 1
            Path(self.hparams.gate, str(os.getpid())).touch()
            while not Path(self.hparams.gate, "open").exists():
                time.sleep(0.2)
        return self.head(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Regression(lightning.LightningModule):
    """Learns one number of `x` from all 64. Rank 0 writes the time at which each step ended to the file `times`."""

    def __init__(self, width: int = 64, depth: int = 1, times=None):
        super().__init__()
        sizes = [64, *[width] * depth]
        hidden = [layer for pair in pairwise(sizes) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
        self.layers = torch.nn.Sequential(*hidden, torch.nn.Linear(width, 1))
        self.times, self.ended = times, []

    def loss(self, batch):
        return (self.layers(batch["x"]).squeeze(1) - batch["x"][:, 0]).square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        return self.layers(batch["x"]).squeeze(1)

    def on_train_batch_end(self, *args):
        self.ended.append(time.time())

    def on_train_end(self):
        if self.times and self.global_rank == 0:
            Path(self.times).write_text(json.dumps(self.ended))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


class Tiny(Regression):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([{"x": row} for row in torch.randn(20_000, 64)], batch_size=2)


class Large(lightning.LightningModule):
    """42M weights. With Adam's two moments, its checkpoint has 500 MB."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(10)))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(4, 2048), batch_size=2)

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        self.auc = BinaryAUROC(validate_args=False)

    def training_step(self, batch):
        return torch.nn.functional.binary_cross_entropy_with_logits(self.layers(batch["x"])[:, 0], batch["y"].float())

    def test_step(self, batch):
        logits, y = self.layers(batch["x"])[:, 0], batch["y"]
        self.auc.update(logits.sigmoid(), y)
        self.log("auc", self.auc)
        self.log("accuracy", ((logits > 0) == y).float().mean())
        self.log("loss", torch.nn.functional.binary_cross_entropy_with_logits(logits, y.float()))

    def predict_step(self, batch):
        return self.layers(batch["x"])[:, 0].sigmoid()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)
