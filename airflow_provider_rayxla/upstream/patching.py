"""Replacing an attribute of another library's object."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock


def around(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    undo.enter_context(mock.patch.object(owner, name, partial(wrapper, getattr(owner, name))))


def run_after(owner: Any, method: str, action: Callable[[], None]) -> None:
    original = getattr(owner, method)

    def followed(*args: Any) -> None:
        original(*args)
        action()

    setattr(owner, method, followed)
