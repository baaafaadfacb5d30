import os
import time
from pathlib import Path

import lightning
import torch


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
