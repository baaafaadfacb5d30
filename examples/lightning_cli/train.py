"""A LightningCLI project that knows nothing of this provider: python train.py fit --config config.yaml"""

from pathlib import Path

import lightning
import pandas as pd
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader


class Prices(lightning.LightningDataModule):
    """`folder` has a subfolder of Parquet files for each split."""

    def __init__(self, folder: str, features: list[str], label: str, batch_size: int = 32):
        super().__init__()
        self.save_hyperparameters()

    def _loader(self, split, **options):
        frame = pd.read_parquet(Path(self.hparams.folder, split)).astype("float32")
        rows = [{name: torch.tensor(value) for name, value in row.items()} for row in frame.to_dict("records")]
        return DataLoader(rows, batch_size=self.hparams.batch_size, **options)

    def train_dataloader(self):
        return self._loader("train", shuffle=True, drop_last=True)

    def val_dataloader(self):
        return self._loader("val")

    def test_dataloader(self):
        return self._loader("test")


class Regressor(lightning.LightningModule):
    def __init__(self, features: list[str], label: str, activation: nn.Module, hidden: int = 16):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(len(features), hidden), activation, nn.Linear(hidden, 1))

    def forward(self, batch):
        return self.layers(torch.stack([batch[name].float() for name in self.hparams.features], 1)).squeeze(1)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch), batch[self.hparams.label])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=len(batch[self.hparams.label]))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch), batch_size=len(batch[self.hparams.label]))


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.features", "model.features")
        parser.link_arguments("data.label", "model.label")


if __name__ == "__main__":
    CLI(Regressor, Prices)
