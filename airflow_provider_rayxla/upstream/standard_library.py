"""The process-wide state that a user's script expects to own, lent to it for a block and then put back."""

import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from airflow_provider_rayxla.upstream.patching import replaced


def command_line(arguments: Sequence[str]) -> AbstractContextManager[None]:
    """argparse, Hydra and LightningCLI read `sys.argv`, which otherwise has the worker's or the service's arguments."""
    return replaced(sys, "argv", list(arguments))


@contextmanager
def environment_variables(**variables: str) -> Iterator[None]:
    """Set variables for the block. Afterwards the whole environment is as before, whatever the script has set."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def no_new_signal_handlers() -> AbstractContextManager[None]:
    """Make `signal.signal` return the current handler and install none.

    Ray runs a worker's code off the main thread, where the real function raises. And a service that loads a model
    must keep its own handlers.
    """
    return replaced(signal, "signal", lambda number, handler: signal.getsignal(number))


@contextmanager
def logging_restored() -> Iterator[None]:
    """Put back the root logger's handlers and level, which Hydra, for one, sets for the whole process."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
