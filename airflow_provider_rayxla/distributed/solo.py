"""Letting a rank act as the only process, as it does while it validates or tests.

Code that was written for one process and code that gathers from several then give the same result. Within `alone`,
`torch.distributed`, the launcher's variables and the Trainer all say rank 0 of 1. The exchanges in `control` still
reach every rank, and `process.current()` still has the real rank. So does a test for rank 0: see `_OnlyRank`.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist

from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.upstream.patching import replaced


@dataclass
class _State:
    is_alone: bool = False
    has_own_batches: bool = False
    is_loading: bool = False
    rank_tests: int = 0


_state = _State()


def is_alone() -> bool:
    return _state.is_alone


def has_own_batches() -> bool:
    """Whether this rank is alone with batches that no other rank evaluates."""
    return _state.has_own_batches


def is_rank_zero() -> bool:
    _state.rank_tests += 1
    return process.current().rank == 0


def rank_tests() -> int:
    """How often code has asked whether this is rank 0."""
    return _state.rank_tests


class _OnlyRank(int):
    """0 as an index or an offset, as in `gathered[rank]`, but equal to 0 only on the real rank 0.

    What follows `if rank == 0` often needs a writer or a client that only that rank has made.
    """

    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        return not is_rank_zero()

    def __eq__(self, other: object) -> bool:
        return other == 0 and is_rank_zero()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __gt__(self, other: int) -> bool:
        return int(bool(self)) > other

    def __le__(self, other: int) -> bool:
        return not self > other


def rank() -> int:
    """The rank that the Trainer reports."""
    if not _state.is_alone:
        return process.current().rank
    # A loader may keep the rows whose index modulo the world size equals its rank.
    return 0 if _state.is_loading else _OnlyRank()


@contextmanager
def loading() -> Iterator[None]:
    """Enter this to make a loader or to fetch from it."""
    with replaced(_state, "is_loading", True):
        yield


@cache
def _group_of_one() -> Any:
    # torch-xla replaces `dist.new_group` with a function that lacks the last argument.
    return dist.distributed_c10d.new_group([process.current().rank], backend="gloo", use_local_synchronization=True)


@contextmanager
def alone() -> Iterator[None]:
    """All ranks must enter this together."""
    if _state.is_alone:
        yield
        return
    # It is found or made from the default group, so that must happen while the default group has all ranks.
    control.group()
    everyone = dist.group.WORLD
    with ExitStack() as undo:
        undo.enter_context(replaced(_state, "is_alone", True))
        undo.callback(setattr, dist.group, "WORLD", everyone)
        dist.group.WORLD = _group_of_one()
        # Streaming libraries divide their rows by these variables.
        for name, value in {"RANK": "0", "WORLD_SIZE": "1"}.items():
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
                os.environ[name] = value
        yield


@contextmanager
def with_own_batches() -> Iterator[None]:
    with replaced(_state, "has_own_batches", True):
        yield
