"""Patterns from Lightning's and PyTorch's documentation, each on one small regression. All train in stock Lightning."""

import argparse
import dataclasses
import enum
import functools
from collections.abc import Callable
from pathlib import Path

import lightning
import numpy as np
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable, instantiate_class
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torchmetrics import MeanAbsoluteError


class Steps:
    def add_layers(self):
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch["x"]).squeeze(1), batch["y"])

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["y"]))

    def configure_optimizers(self):
        return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], lr=0.05, momentum=0.5)


class Base(Steps, lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.add_layers()


class OldImport(Steps, pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.add_layers()

    def configure_callbacks(self):
        from pytorch_lightning.callbacks.gradient_accumulation_scheduler import GradientAccumulationScheduler

        return GradientAccumulationScheduler({1: 2})


class Normalized(Base):
    def __init__(self):
        super().__init__()
        self.backbone.insert(1, nn.BatchNorm1d(6))


class Recomputed(Base):
    def __init__(self, how: str = "plain", dropout: float = 0.0, norm: bool = False):
        super().__init__()
        self.how = how
        self.inner = nn.Sequential(
            nn.Linear(6, 6), nn.Dropout(dropout), nn.Tanh(), nn.Linear(6, 6), nn.Dropout(dropout)
        ).extend([nn.BatchNorm1d(6)] * norm)

    def forward(self, x):
        x = self.backbone(x)
        for _ in range(2):
            if self.how == "not" or not self.training:
                x = self.inner(x)
            elif self.how == "sequential":
                x = checkpoint_sequential(self.inner, 2, x, use_reentrant=False)
            else:
                x = checkpoint(self.inner, x, use_reentrant=self.how == "reentrant")
        return self.head(x)


class Transformer(Base):
    def __init__(self, recompute: bool, dropout: float = 0.0):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 6, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        self.backbone = BertModel(BertConfig(vocab_size=9, max_position_embeddings=4, **sizes, **rates), False)
        if recompute:
            self.backbone.gradient_checkpointing_enable()

    def forward(self, x):
        return self.head(self.backbone((x.abs() * 3).long().clamp(max=8)).last_hidden_state.mean(1))


class PartlyCompiled(Base):
    def __init__(self, backend: str = "inductor"):
        super().__init__()
        self.backbone = torch.compile(self.backbone, backend=backend)


def wholly_compiled():
    return torch.compile(Base(), backend="eager")


class TouchedParameters(Base):
    """Everything here is lost if a parameter becomes another object on its way to the device."""

    def __init__(self):
        super().__init__()
        self.head.weight.register_hook(lambda gradient: gradient * 0.25)
        self.backbone[0].bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad * 0))
        self.head.bias.rate = 0.2
        self.decayed = [self.backbone[0].weight]
        self.optimizer = torch.optim.SGD([{"params": p, "lr": getattr(p, "rate", 0.05)} for p in self.parameters()])

    def training_step(self, batch):
        return self.head.bias.rate * self.loss(batch) + sum(weight.square().sum() for weight in self.decayed)

    def configure_optimizers(self):
        return self.optimizer


class Exponential(Base):
    def forward(self, x):
        functions = [nn.ELU(0.5), nn.SELU(), nn.CELU(2.0), nn.ELU(inplace=True), nn.CELU(2.0, inplace=True)]
        return self.head(sum(function(self.backbone[0](x)) for function in functions) / 5)


class Parametrized(Base):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.backbone[0])
        nn.utils.spectral_norm(self.head)


class Plateau(Base):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "train_loss", "interval": "step"}]


class ManualPlateau(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer, loss = self.optimizers(), self.loss(batch)
        optimizer.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(optimizer, 1.0, "norm")
        optimizer.step()
        self.lr_schedulers().step(loss.item())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)]


class TakingTurns(ManualPlateau):
    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(self.loss(batch))
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (self.backbone, self.head)]


class LineSearch(Base):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, history_size=2, line_search_fn="strong_wolfe")


class _StepByLoss(torch.optim.Optimizer):
    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter -= parameter.grad * 0.1 / (1 + loss)


class OwnOptimizer(Base):
    def configure_optimizers(self):
        return _StepByLoss(self.parameters(), {})


class Scheduled(Base):
    def configure_optimizers(self):
        optimizer, steps = torch.optim.AdamW(self.parameters()), self.trainer.estimated_stepping_batches
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps), "interval": "step"}
        ]


class ChainedSchedules(Base):
    def configure_optimizers(self):
        optimizer, kinds = super().configure_optimizers(), torch.optim.lr_scheduler
        parts = [kinds.LambdaLR(optimizer, lambda epoch: 0.5), kinds.MultiStepLR(optimizer, [1])]
        return [optimizer], [kinds.SequentialLR(optimizer, parts, [2])]


class HooksAroundTheStep(Base):
    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.param_groups[0]["lr"] = 0.05 * min(1, (self.global_step + 1) / 5)
        optimizer.step(closure=closure)

    def on_after_batch_transfer(self, batch, index):
        return {**batch, "x": batch["x"] * 0.5}

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(lightning.pytorch.utilities.grad_norm(self.head, 2))

    def on_after_backward(self):
        self.head.bias.grad.mul_(0.5)

    def on_train_batch_end(self, *args):
        self.head.weight.data.clamp_(-0.3, 0.3)


class LayersInSetup(Steps, lightning.LightningModule):
    def setup(self, stage):
        self.add_layers()


class LayersInConfigureModel(Steps, lightning.LightningModule):
    def configure_model(self):
        if not hasattr(self, "head"):
            self.add_layers()


class Packed(Base):
    def __init__(self, kind: str = "GRU"):
        super().__init__()
        self.backbone = getattr(nn, kind)(1, 3, batch_first=True, bidirectional=kind == "LSTM", num_layers=1)
        self.head = nn.Linear(3 * (1 + self.backbone.bidirectional), 1)

    def forward(self, x):
        lengths = 2 + (x[:, 0] > 0).long().cpu()
        packed = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True, enforce_sorted=False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.backbone(packed)[0], batch_first=True)[0].sum(1))


class Sparse(Base):
    def __init__(self, optimizer: str = "Adagrad", functional: bool = False):
        super().__init__()
        self.backbone, self.kind, self.functional = nn.Embedding(10, 6, sparse=True), optimizer, functional

    def forward(self, x):
        ids = (x.abs() * 3).long().clamp(max=9)
        table = functools.partial(nn.functional.embedding, weight=self.backbone.weight, sparse=True)
        return self.head((table if self.functional else self.backbone)(ids).mean(1))

    def configure_optimizers(self):
        return getattr(torch.optim, self.kind)(self.backbone.parameters(), lr=0.05)


class Drawing(Base):
    def __init__(self):
        super().__init__()
        self.error, self.example_input_array = MeanAbsoluteError(), torch.zeros(2, 4)

    def validation_step(self, batch):
        super().validation_step(batch)
        self.log("error", self.error(self(batch["x"]).squeeze(1), batch["y"]), prog_bar=True, batch_size=1)
        self.logger.experiment.add_histogram("weights", self.head.weight, self.global_step)

    def on_train_epoch_end(self):
        self.logger.experiment.add_image("head", self.head.weight.detach()[None].sigmoid(), self.current_epoch)


class Summarized(Base):
    def __init__(self):
        super().__init__()
        self.example_input_array = torch.zeros(2, 4)

    def on_train_epoch_end(self):
        with torch.no_grad():
            self.log("sample", self(self.example_input_array.to(self.device)).mean())


class Size(enum.Enum):
    SMALL = "small"


@dataclasses.dataclass
class Settings:
    rate: float = 0.05


class FromParts(Base):
    def __init__(
        self,
        parts: dict[str, nn.Module],
        optimizer: OptimizerCallable,
        scheduler: LRSchedulerCallable,
        last: Callable = torch.tanh,
        untyped=None,
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.backbone = nn.Sequential(parts["body"], untyped)

    def forward(self, x):
        return self.head(self.hparams.last(self.backbone(x)))

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters())
        return [optimizer], [self.hparams.scheduler(optimizer)]


def from_parts_by_hand():
    body = nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(0.3))
    optimizer = functools.partial(torch.optim.SGD, lr=0.04)
    scheduler = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    return FromParts({"body": body}, optimizer, scheduler, nn.functional.relu, nn.Softplus(2.0))


def chain(layers: list[nn.Module]):
    return nn.Sequential(*layers)


class BuildsItsOwnParts(Base):
    """An annotation asks for an entry as it is. One that lacks arguments is still a dict without it."""

    def __init__(self, activation: dict, optimizer, typed: dict):
        super().__init__()
        self.save_hyperparameters()
        self.backbone[1] = instantiate_class((), activation)
        self.backbone.append(instantiate_class((), typed))

    def configure_optimizers(self):
        return instantiate_class(self.parameters(), self.hparams.optimizer)


class OddHyperparameters(Base):
    def __init__(
        self,
        make=functools.partial(torch.optim.SGD, lr=0.05),  # noqa: B008
        settings=Settings(),  # noqa: B008
        size=Size.SMALL,
        kind=nn.ReLU,
        options=argparse.Namespace(scale=2),  # noqa: B008
        means=np.ones(3),  # noqa: B008
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def configure_optimizers(self):
        return self.hparams.make(self.parameters())


class Annealed(Base):
    """Keeps its state in attributes and in NumPy."""

    def __init__(self):
        super().__init__()
        self.scale, self.seen = 1.0, np.zeros(2)

    def on_train_epoch_start(self):
        self.scale *= 0.8
        if self.current_epoch == 1:
            self.head.bias.requires_grad_(False)

    def training_step(self, batch):
        self.seen += 1
        return self.loss(batch) * self.scale * float(1 + 1 / self.seen.sum())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = argparse.Namespace(counts=self.seen)

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"].counts.copy()


class ThawsItself(Base):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)

    def training_step(self, batch):
        if self.global_step == 5:
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.requires_grad_().parameters()})
        return self.loss(batch)


class StopsItself(Base):
    def on_train_batch_end(self, *args):
        self.trainer.should_stop = self.trainer.should_stop or (self.global_step == 6 and self.global_rank == 0)


class Tunable(Base):
    def __init__(self):
        super().__init__()
        self.lr = 0.001

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class SizesItsBatches(Base):
    batch_size = 1

    def train_dataloader(self):
        return torch.utils.data.DataLoader(
            [{"x": torch.ones(4) * at / 32, "y": torch.tensor(at / 32)} for at in range(32)], self.batch_size
        )

    val_dataloader = train_dataloader


class MergesAtTheEnd(Base):
    def on_fit_end(self):
        self.head.weight.data.mul_(2)


class Drifting(Base):
    def on_train_batch_end(self, outputs, batch, index):
        self.head.bias.data += 0.01 * batch["y"].mean()


class Exact(Base):
    """Fails if a label or an id was rounded on its way here."""

    def __init__(self):
        super().__init__()
        self.backbone.insert(0, nn.LayerNorm(4))
        self.mix = nn.Parameter(torch.eye(4))

    def forward(self, x):
        by_hand = nn.functional.layer_norm(x, (4,), self.mix[0]).lerp(self.mix[1], 0.5)
        return self.head(self.backbone(x) + self.backbone(x @ self.mix) + self.backbone(by_hand))

    def on_before_batch_transfer(self, batch, index):
        assert batch["id"].tolist() == [2.0**24 + 1] * len(batch["id"])
        return batch

    def loss(self, batch):
        assert (batch["label"] == 1001).all() and self(batch["x"]).dtype == self.head.weight.dtype == torch.bfloat16
        return super().loss(batch)


def with_ids(columns, *, training, rng):
    rows = {name: torch.from_numpy(values) for name, values in columns.items()}
    return {**rows, "id": torch.full_like(rows["y"], 2**24 + 1, dtype=torch.float64), "label": rows["y"] * 0 + 1001}


def halve_head(trainer, module):
    module.head.weight.data.mul_(0.5)


def look_on(trainer, module):
    pass


def rows_of(batch):
    return len(batch["y"])


class Interrupt(callbacks.Callback):
    """Raises before the step that the file `trap` names, or after the last one if it says `end`."""

    def __init__(self, trap: str):
        self.trap = Path(trap)

    def _spring(self, at):
        if self.trap.exists() and self.trap.read_text() == at:
            raise InterruptedError

    def on_train_batch_start(self, trainer, *args):
        self._spring(str(trainer.global_step))

    def on_train_end(self, *args):
        self._spring("end")
