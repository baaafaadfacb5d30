"""Running a training script as `python train.py` would, with a say in its Trainers and in their `fit`."""

import inspect
import io
import logging
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, UserCodeError
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode

T = TypeVar("T")

# A script has the process's arguments and `__main__` to itself.
RUNNING = threading.RLock()
_LAST_CHARACTERS = 2000


@dataclass
class Fit:
    """A call of `Trainer.fit`."""

    trainer: Any
    model: Any
    train_dataloaders: Any = None
    val_dataloaders: Any = None
    datamodule: Any = None
    ckpt_path: Any = None
    weights_only: bool | None = None
    proceed: Callable[..., None] | None = None

    def __post_init__(self) -> None:
        if hasattr(self.train_dataloaders, "prepare_data_per_node") and self.datamodule is None:
            self.datamodule, self.train_dataloaders = self.train_dataloaders, None

    def run(self) -> None:
        (self.proceed or self.trainer.fit)(
            self.model, self.train_dataloaders, self.val_dataloaders, self.datamodule, self.ckpt_path, self.weights_only
        )


# Gets the Trainer, its own `__init__` and the script's keywords for that.
MakeTrainer = Callable[[Any, Callable[..., None], Json], None]


class _Leave(BaseException):
    """Ends the script. Its `except Exception` must not turn a failed fit into a run that succeeded."""


class _Tail(io.TextIOBase):
    """Passes everything on, and keeps the end: argparse and Hydra say there why they exit."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.text = stream, ""

    def write(self, text: str) -> int:
        self.text = (self.text + text)[-_LAST_CHARACTERS:]
        self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def fileno(self) -> int:
        return int(self.stream.fileno())

    def close(self) -> None:
        """A log handler of the script may still write to it."""


def _intercept(stack: ExitStack, kind: Any, make_trainer: MakeTrainer, on_fit: Callable[[Fit], None]) -> None:
    stock_init, stock_fit = kind.__init__, kind.fit

    # LightningCLI reads the signatures, which `wraps` keeps.
    @wraps(stock_init)
    def init(self: Any, **options: Any) -> None:
        make_trainer(self, partial(stock_init, self), options)

    @wraps(stock_fit)
    def fit(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stock_fit).bind(*args, **kwargs).arguments
        trainer = given.pop("self")
        # What is built from here on is not the script's.
        with mock.patch.object(kind, "__init__", stock_init):
            on_fit(Fit(trainer, **given, proceed=partial(stock_fit, trainer)))

    stack.enter_context(mock.patch.multiple(kind, __init__=init, fit=fit))


def _execute(script: Sequence[str], code: ArchivedCode | None) -> None:
    if code:
        code.run_as_main(script[0])
        return
    path = Path(script[0]).absolute()
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    runpy.run_path(str(path), run_name="__main__")


def _exit_error(name: str, exit: SystemExit, said: str) -> BaseException:
    if isinstance(exit.__context__, Exception) and exit.code != 2:
        return exit.__context__
    reason = exit.code if isinstance(exit.code, str) else "".join(said.strip().splitlines(keepends=True)[-8:])
    # 2 is the code for a wrong command line.
    kind = ConfigurationError if exit.code == 2 else UserCodeError
    return kind(f"{name} exited with code {exit.code if isinstance(exit.code, int) else 1}.", traceback=reason)


def run(
    script: Sequence[str], make_trainer: MakeTrainer, on_fit: Callable[[Fit], None], code: ArchivedCode | None = None
) -> None:
    """Run a file of the current folder, or of `code`, with its arguments. `on_fit` stands in for each `fit`."""
    ended: list[BaseException] = []

    def guarded(fit: Fit) -> None:
        try:
            if not ended:
                on_fit(fit)
                return
        except BaseException as error:
            ended.append(error)
        raise _Leave

    tail, packages = _Tail(sys.stderr), ["lightning.pytorch", *filter(find_spec, ["pytorch_lightning"] if code else [])]
    with RUNNING, ExitStack() as stack:
        for kind in {import_module(package).Trainer for package in packages}:
            _intercept(stack, kind, make_trainer, guarded)
        stack.enter_context(mock.patch.object(sys, "argv", list(script)))
        # Else Hydra prints the error and exits.
        stack.enter_context(mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"))
        stack.enter_context(redirect_stderr(tail))
        if code or threading.current_thread() is not threading.main_thread():
            # Ray runs a worker's code off the main thread, where this call raises. A service keeps its own handlers.
            stack.enter_context(mock.patch.object(signal, "signal", lambda number, handler: signal.getsignal(number)))
        try:
            _execute(script, code)
        except SystemExit as exit:
            if exit.code:
                ended.append(_exit_error(script[0], exit, tail.text))
        except BaseException as error:
            ended.append(error)
    if ended:
        raise ended[0]


def never_fitted(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name} ended without calling Trainer.fit, so nothing was trained. Check its arguments: "
        "LightningCLI needs 'fit' as the first. A loop of your own, or Fabric's, belongs in a RayJobOperator."
    )


def on_this_cpu(trainer: Any, init: Callable[..., None], options: Json) -> None:
    """Make a Trainer that asks for no device and joins no other process."""
    old = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    package = "pytorch_lightning" if old else "lightning.pytorch"
    environment = import_module(f"{package}.plugins.environments").LightningEnvironment()
    alone = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "plugins": [environment]}
    # Private: where torch-xla is installed, this banner asks a cloud's metadata host for TPUs.
    with mock.patch(f"{package}.trainer.setup._log_device_info"):
        init(**{**options, **alone})


@contextmanager
def _logging_kept() -> Iterator[None]:
    """Hydra, for one, sets up logging for the whole process."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)


class _Reached(BaseException):
    pass


def until_fit(script: Sequence[str], use: Callable[[Fit], T], code: ArchivedCode | None = None, *, seed: int) -> T:
    """Run the script as far as its `fit`, and give that to `use` while all that the script set up is still there."""
    results: list[T] = []

    def on_fit(fit: Fit) -> None:
        results.append(use(fit))
        raise _Reached

    try:
        # A model that is only loaded is no new experiment. `seed_everything()` takes the seed from this variable.
        with RUNNING, _logging_kept(), mock.patch.dict(os.environ, WANDB_MODE="disabled", PL_GLOBAL_SEED=str(seed)):
            run(script, on_this_cpu, on_fit, code)
    except _Reached:
        return results[0]
    raise never_fitted(script[0])
