import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Waves(lightning.LightningDataModule):
    def __init__(self, rows, batch_size):
        super().__init__()
        self.save_hyperparameters()

    def _loader(self, seed, **options):
        x = torch.randn(self.hparams.rows, 2, generator=torch.Generator().manual_seed(seed))
        return DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), self.hparams.batch_size, **options)

    def train_dataloader(self):
        return self._loader(0, shuffle=True)

    def val_dataloader(self):
        return self._loader(1)

    def test_dataloader(self):
        return self._loader(2)


class WaveModel(lightning.LightningModule):
    def __init__(self, sizes, optimizer):
        super().__init__()
        self.make_optimizer = optimizer
        self.layers = nn.Sequential(nn.Linear(sizes[0], sizes[1]), nn.Tanh(), nn.Linear(sizes[1], 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())
