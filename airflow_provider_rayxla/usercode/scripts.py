"""Running a training script as `python train.py` would, but with control over its Trainers and their `fit`."""

from __future__ import annotations

import io
import runpy
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from airflow_provider_rayxla.protocol.errors import ConfigurationError, UserCodeError
from airflow_provider_rayxla.upstream import standard_library
from airflow_provider_rayxla.upstream.lightning import loggers
from airflow_provider_rayxla.upstream.lightning.scripts import (
    MakeTrainer,
    initialize_on_cpu,
    intercepted,
    trainer_classes,
)
from airflow_provider_rayxla.usercode.archived_code import PROCESS_LOCK, ArchivedCode

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

T = TypeVar("T")

_STDERR_CHARACTERS = 2000
# What argparse and others exit with when the command line is wrong.
_USAGE_EXIT_CODE = 2


@dataclass
class Fit:
    """A call of `Trainer.fit`, with its arguments. `proceed` is the original method, where that has been replaced."""

    trainer: Trainer
    model: Any
    train_dataloaders: Any = None
    val_dataloaders: Any = None
    datamodule: Any = None
    ckpt_path: Any = None
    weights_only: bool | None = None
    proceed: Callable[..., None] | None = None

    def __post_init__(self) -> None:
        # As Lightning does, accept a DataModule as the second argument.
        if hasattr(self.train_dataloaders, "prepare_data_per_node") and self.datamodule is None:
            self.datamodule, self.train_dataloaders = self.train_dataloaders, None

    def run(self) -> None:
        (self.proceed or self.trainer.fit)(
            self.model, self.train_dataloaders, self.val_dataloaders, self.datamodule, self.ckpt_path, self.weights_only
        )


class _EndScript(BaseException):
    """Ends the script after a failed `fit`. It is no Exception, so that the script cannot catch it and succeed."""


class _FitReached(BaseException):
    """Ends a script that is run only as far as its `fit`."""


class _StderrTail(io.TextIOBase):
    """Forwards to a stream and keeps the last of the text, which is where argparse and Hydra say why they exit."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.text = stream, ""

    def write(self, text: str) -> int:
        self.text = (self.text + text)[-_STDERR_CHARACTERS:]
        self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def fileno(self) -> int:
        return self.stream.fileno()

    def close(self) -> None:
        """Stay open, because a log handler that the script installed may still write here."""


def _execute(name: str, code: ArchivedCode | None) -> None:
    if code:
        code.run_as_main(name)
        return
    path = Path(name).absolute()
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    runpy.run_path(str(path), run_name="__main__")


def _exit_error(name: str, exit: SystemExit, stderr: str) -> BaseException:
    """The error to report for a script that exited with a failure. If it did so in an `except`, that is the cause."""
    if isinstance(exit.__context__, Exception) and exit.code != _USAGE_EXIT_CODE:
        return exit.__context__
    reason = exit.code if isinstance(exit.code, str) else "".join(stderr.strip().splitlines(keepends=True)[-8:])
    kind = ConfigurationError if exit.code == _USAGE_EXIT_CODE else UserCodeError
    return kind(f"{name} exited with code {exit.code if isinstance(exit.code, int) else 1}.", traceback=reason)


def run(
    script: Sequence[str], make_trainer: MakeTrainer, on_fit: Callable[[Fit], None], code: ArchivedCode | None = None
) -> None:
    """Run a file of the current folder, or of `code`, with its arguments. `on_fit` runs in place of each `fit`."""
    errors: list[BaseException] = []

    def fit_or_end(trainer: Trainer, original_fit: Callable[..., None], arguments: dict[str, Any]) -> None:
        try:
            if not errors:
                on_fit(Fit(trainer, **arguments, proceed=original_fit))
                return
        except BaseException as error:
            errors.append(error)
        raise _EndScript

    stderr = _StderrTail(sys.stderr)
    with PROCESS_LOCK, ExitStack() as stack:
        # On a worker, `pytorch_lightning` is redirected to Lightning. In the user's own process it is not.
        for trainer_class in trainer_classes(standalone_too=code is not None):
            stack.enter_context(intercepted(trainer_class, make_trainer, fit_or_end))
        stack.enter_context(standard_library.command_line(script))
        # Without this variable, Hydra prints an error and exits instead of raising it.
        stack.enter_context(standard_library.environment_variables(HYDRA_FULL_ERROR="1"))
        stack.enter_context(redirect_stderr(stderr))
        if code or threading.current_thread() is not threading.main_thread():
            stack.enter_context(standard_library.no_new_signal_handlers())
        try:
            _execute(script[0], code)
        except SystemExit as exit:
            if exit.code:
                errors.append(_exit_error(script[0], exit, stderr.text))
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]


def never_fitted(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name} ended without calling Trainer.fit, so nothing was trained. Check its arguments: "
        "LightningCLI needs 'fit' as the first. A loop of your own, or Fabric's, belongs in a RayJobOperator."
    )


def until_fit(script: Sequence[str], use: Callable[[Fit], T], code: ArchivedCode | None = None, *, seed: int) -> T:
    """Run the script as far as its `fit`, and call `use` there, while all that the script has set up still exists."""
    results: list[T] = []

    def on_fit(fit: Fit) -> None:
        results.append(use(fit))
        raise _FitReached

    # Loading a model must not start a new run in MLflow or W&B. `seed_everything()` reads the second variable.
    variables = standard_library.environment_variables(WANDB_MODE="disabled", PL_GLOBAL_SEED=str(seed))
    try:
        with PROCESS_LOCK, standard_library.logging_restored(), variables, tempfile.TemporaryDirectory() as folder:
            packages = {kind.__module__.partition(".trainer")[0] for kind in trainer_classes(standalone_too=bool(code))}
            with loggers.mlflow_recorded(Path(folder, "log"), secrets.token_hex(16), packages):
                run(script, initialize_on_cpu, on_fit, code)
    except _FitReached:
        return results[0]
    raise never_fitted(script[0])
