"""The patches that give this package control over the Trainers that a user's script builds.

A script names `Trainer` itself, so there is no place to pass in a subclass. Importing this module does not import
Lightning.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
_initializing = threading.RLock()
# The accelerator for the Trainers that this thread makes within `trainers_for_inference`.
_inference_on: ContextVar[str | None] = ContextVar("inference_on", default=None)
_QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
_NOT_FOR_INFERENCE = {"Checkpoint", "EarlyStopping", "LearningRateMonitor", "ModelSummary", "ProgressBar"}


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


def _package_of(value: object) -> str:
    is_standalone = any(base.__module__.startswith(f"{_STANDALONE_PACKAGE}.") for base in type(value).__mro__)
    return _STANDALONE_PACKAGE if is_standalone else _PACKAGE


@contextmanager
def without_device_report(package: str = _PACKAGE) -> Iterator[None]:
    """A Trainer logs which devices are available, and no option turns that off.

    Where torch-xla is installed, finding that out imports it, which takes seconds, and asks the cloud's metadata host.
    """
    with _initializing, replaced(import_module(f"{package}.trainer.setup"), "_log_device_info", lambda trainer: None):
        yield


def initialize_on_cpu(trainer: Trainer, init: Callable[..., None], options: Json, accelerator: str = "cpu") -> None:
    """Initialize a Trainer that uses this process's CPU, looks for no device and joins no other process."""
    package = _package_of(trainer)
    environment = import_module(f"{package}.plugins.environments").LightningEnvironment()
    alone = {"accelerator": accelerator, "devices": 1, "num_nodes": 1, "strategy": "auto", "plugins": [environment]}
    with without_device_report(package):
        init(**{**options, **alone})


def initialize_for_inference(trainer: Trainer, init: Callable[..., None], options: Json, accelerator: str) -> None:
    """As `initialize_on_cpu`, for a Trainer that writes and shows nothing.

    Callbacks that a library pickled on a worker are of the other package, and this Trainer would refuse them.
    """
    given = options.get("callbacks") or []
    callbacks = [
        one
        for one in (given if isinstance(given, list) else [given])
        if _package_of(one) == _package_of(trainer)
        and _NOT_FOR_INFERENCE.isdisjoint(base.__name__ for base in type(one).__mro__)
    ]
    initialize_on_cpu(trainer, init, {**options, **_QUIET, "callbacks": callbacks}, accelerator)


def _follow_inference(trainer_class: Any) -> None:
    stock = trainer_class.__init__

    @wraps(stock)
    def init(self: Trainer, **options: Any) -> None:
        if accelerator := _inference_on.get():
            initialize_for_inference(self, partial(stock, self), options, accelerator)
        else:
            stock(self, **options)

    init.follows_inference = True  # type: ignore[attr-defined]
    trainer_class.__init__ = init


@contextmanager
def trainers_for_inference(accelerator: str) -> Iterator[None]:
    """The Trainers that this thread makes within the block are initialized for inference.

    The patch stays, and does nothing outside the block. So a service's requests need no lock.
    """
    for package in (_PACKAGE, _STANDALONE_PACKAGE):
        trainer_class = getattr(sys.modules.get(package), "Trainer", None)
        if trainer_class and not hasattr(trainer_class.__init__, "follows_inference"):
            _follow_inference(trainer_class)
    token = _inference_on.set(accelerator)
    try:
        yield
    finally:
        _inference_on.reset(token)
