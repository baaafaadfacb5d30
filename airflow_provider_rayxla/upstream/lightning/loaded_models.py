"""The private attributes that loading a model needs. Importing this module imports neither Lightning nor PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


def uncompiled(model: Any) -> Any:
    """The LightningModule itself, if `model` is the wrapper that `torch.compile` returned for one."""
    return model._orig_mod if type(model).__name__ == "OptimizedModule" else model


@contextmanager
def trainer_restored(model: LightningModule) -> Iterator[None]:
    """After the block, the model has the Trainer that it had before. The public `trainer` raises if it has none."""
    trainer = model._trainer
    yield
    model.trainer = trainer
