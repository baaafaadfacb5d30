"""Keeping large arguments out of what `save_hyperparameters` copies and saves."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningModule
from lightning.pytorch.core.mixins import hparams_mixin
from lightning.pytorch.utilities import parsing

from airflow_provider_rayxla.upstream.patching import replaced


@contextmanager
def never_copying(values: Iterable[Any]) -> Iterator[None]:
    """`save_hyperparameters` deep-copies every constructor argument, which would give each worker its own gigabytes."""
    shared = {id(value): value for value in values}
    patched = SimpleNamespace(copy=copy.copy, deepcopy=lambda value: copy.deepcopy(value, dict(shared)))
    with replaced(parsing, "copy", patched), replaced(hparams_mixin, "copy", patched):
        yield


def hide_hyperparameters(module: LightningModule, values: Iterable[Any]) -> None:
    """Keep values readable as `self.hparams.name`, but out of what Lightning pickles, logs and saves."""
    ids = {id(value) for value in values}
    hidden = {name: value for name, value in module.hparams.items() if id(value) in ids}

    class WithHidden(AttributeDict):
        def __missing__(self, name: str) -> Any:
            return hidden[name]

        def get(self, name: str, default: Any = None) -> Any:
            return hidden[name] if name in hidden else super().get(name, default)

    if hidden:
        module._hparams = WithHidden({name: value for name, value in module.hparams.items() if name not in hidden})
        module._hparams_initial = AttributeDict(module._hparams)  # type: ignore[assignment]
