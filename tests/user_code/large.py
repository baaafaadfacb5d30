"""Models that are built in `configure_model` or on the meta device, and what is hard to split."""

import copy

import lightning
import torch
from recipes import Base, Steps
from torch import nn

WIDTH = 1030


class Stack(Steps, lightning.LightningModule):
    """Blocks of a million weights, with a tied pair, a scalar, a buffer and an initialization of its own."""

    def __init__(self, where="constructor", own_values=True):
        super().__init__()
        self.own_values = own_values
        if where != "configure_model":
            with torch.device("meta" if where == "meta" else "cpu"):
                self.add_layers()

    def configure_model(self):
        if not hasattr(self, "head"):
            self.add_layers()

    def add_layers(self):
        self.first = nn.Linear(4, WIDTH)
        self.backbone = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(True)) for _ in range(3)))
        self.back = nn.Linear(4, WIDTH, bias=False)
        self.back.weight = self.first.weight
        self.head = nn.Linear(WIDTH, 1)
        self.scale = nn.Parameter(torch.empty(()))
        self.register_buffer("shift", torch.empty(4))
        self.reset_parameters()

    def reset_parameters(self):
        if self.own_values:
            nn.init.constant_(self.scale, 0.5)
            nn.init.uniform_(self.shift)

    def forward(self, x):
        return self.head(self.backbone(self.first(x + self.shift)) + self.back(x)) * self.scale

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001, momentum=0.5)


class SplitBeforeItIsWhole(Stack):
    def on_train_start(self):
        assert self.trainer.strategy.restore_checkpoint_after_setup


class ByHand(Stack):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()


class OwnLayerOnEachRank(Base):
    def __init__(self):
        super().__init__()
        self.other = copy.deepcopy(self.head)

    def forward(self, x):
        return (self.other if self.global_rank else self.head)(self.backbone(x))


class ListsEarly(Base):
    def __init__(self):
        super().__init__()
        self.trained = list(self.parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.trained, lr=0.1)


class LosesAShard(Base):
    def on_train_batch_end(self, *args):
        if self.global_rank == 1:
            self.backbone[0].weight.detach().to_local().fill_(torch.nan)
