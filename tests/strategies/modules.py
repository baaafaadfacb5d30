"""Ordinary LightningModules, one per feature. Each trains the same on global batches as on any split of them."""

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

ROWS, BATCH = 64, 16


def rows():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(ROWS, 8, generator=generator)
    return x, (x[:, :3].sum(1) + torch.randn(ROWS, generator=generator) > 0).float()


class Data(lightning.LightningDataModule):
    """Unshuffled, so that the ranks' batches together are the batch of a single process."""

    def _loader(self):
        data, world = TensorDataset(*rows()), self.trainer.world_size
        sampler = torch.utils.data.DistributedSampler(data, world, self.trainer.global_rank, shuffle=False)
        return DataLoader(data, batch_size=BATCH // world, sampler=sampler)

    def train_dataloader(self):
        return self._loader()

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()).tanh()).squeeze(1)

    def loss(self, batch):
        return functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01, eps=1e-4)


class Scheduled(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Sgd(Plain):
    """Unlike Adam, SGD shows a wrong scale of the gradients."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.5)


class TwoOptimizers(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        rest = [*self.second.parameters(), *self.head.parameters()]
        return torch.optim.SGD(self.first.parameters(), lr=0.5), torch.optim.Adam(rest, lr=0.01, eps=1e-4)


class FrozenAndUnused(Plain):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)
        self.never = nn.Linear(8, 8)
        self.sometimes = nn.Parameter(torch.zeros(8))

    def training_step(self, batch):
        # Only the last rank uses it, and weighs it so that the mean over ranks is the same for any number of them.
        last = self.global_rank == self.trainer.world_size - 1
        return self.loss(batch) + ((self.sometimes - 1).square().sum() * self.trainer.world_size if last else 0)


class Tied(Sgd):
    def __init__(self):
        super().__init__()
        self.second.weight = self.first.weight


class ListsItsParameters(Plain):
    def __init__(self):
        super().__init__()
        self.trained = list(self.parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.trained, lr=0.5)


class ConfiguredLate(Sgd):
    def configure_model(self):
        if not hasattr(self, "late"):
            self.late = nn.Linear(8, 8)

    def forward(self, x):
        return super().forward(self.late(x))


class Normalized(Sgd):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return super().forward(self.norm(x))


class Contrastive(Sgd):
    """Its loss needs the rows of all ranks, with gradients."""

    def training_step(self, batch):
        logits = self.all_gather(self(batch[0]), sync_grads=True).flatten()
        return (logits.var() - 1).square() / 5


class Measured(Scheduled):
    def __init__(self):
        super().__init__()
        self.accuracy, self.auc = BinaryAccuracy(validate_args=False), BinaryAUROC(validate_args=False)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("own", loss)
        return loss

    def validation_step(self, batch):
        chances = self(batch[0]).sigmoid()
        for name, metric in (("accuracy", self.accuracy), ("auc", self.auc)):
            metric.update(chances, batch[1].long())
            self.log(name, metric)
        self.log("loss", self.loss(batch), sync_dist=True)
        self.log("rows", float(len(chances)), sync_dist=True, reduce_fx="sum")
        self.log("highest", chances.max(), sync_dist=True, reduce_fx="max")
        self.log("rank", float(self.global_rank))

    def test_step(self, batch):
        self.validation_step(batch)

    def predict_step(self, batch):
        return self(batch[0])
