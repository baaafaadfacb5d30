"""The patches that give this package control over the Trainers that a user's script builds.

A script names `Trainer` itself, so there is no place to pass in a subclass. Importing this module does not import
Lightning.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.upstream.patching import replaced

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Initializes a Trainer. It gets the Trainer, its original `__init__`, and the keywords that the script gave.
MakeTrainer = Callable[["Trainer", Callable[..., None], Json], None]
# Runs in place of `fit`. It gets the Trainer, its original `fit`, and the script's arguments by name.
OnFit = Callable[["Trainer", Callable[..., None], dict[str, Any]], None]

# Lightning is published twice. The two packages have the same source, but each has its own classes.
_PACKAGE, _STANDALONE_PACKAGE = "lightning.pytorch", "pytorch_lightning"


def trainer_classes(*, standalone_too: bool) -> set[type[Trainer]]:
    """Lightning's Trainer and, if asked for and installed, that of `pytorch_lightning`."""
    packages = [_PACKAGE]
    if standalone_too and find_spec(_STANDALONE_PACKAGE):
        packages.append(_STANDALONE_PACKAGE)
    return {import_module(package).Trainer for package in packages}


@contextmanager
def intercepted(trainer_class: type[Trainer], make_trainer: MakeTrainer, on_fit: OnFit) -> Iterator[None]:
    """Within the block, `make_trainer` replaces the class's `__init__`, and `on_fit` its `fit`."""
    original_init, original_fit = trainer_class.__init__, trainer_class.fit

    # LightningCLI builds its options from the signatures, which `wraps` keeps.
    @wraps(original_init)
    def init(self: Trainer, **options: Any) -> None:
        make_trainer(self, partial(original_init, self), options)

    @wraps(original_fit)
    def fit(*args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(original_fit).bind(*args, **kwargs).arguments
        trainer = arguments.pop("self")
        # A Trainer that is built during `fit` is not the script's, and is left as it is.
        with replaced(trainer_class, "__init__", original_init):
            on_fit(trainer, partial(original_fit, trainer), arguments)

    with replaced(trainer_class, "__init__", init), replaced(trainer_class, "fit", fit):
        yield


def initialize_on_cpu(trainer: Trainer, init: Callable[..., None], options: Json) -> None:
    """Initialize a Trainer that uses this process's CPU, looks for no device and joins no other process."""
    is_standalone = any(base.__module__.startswith(f"{_STANDALONE_PACKAGE}.") for base in type(trainer).__mro__)
    package = _STANDALONE_PACKAGE if is_standalone else _PACKAGE
    environment = import_module(f"{package}.plugins.environments").LightningEnvironment()
    alone = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "plugins": [environment]}
    # Lightning logs which devices are available. Where torch-xla is installed, finding that out sends a request to
    # the cloud's metadata host, and no option turns it off.
    with replaced(import_module(f"{package}.trainer.setup"), "_log_device_info", lambda trainer: None):
        init(**{**options, **alone})
