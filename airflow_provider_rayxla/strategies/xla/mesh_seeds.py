"""Python's, NumPy's and PyTorch's generators on the hosts of one mesh.

What the model draws there becomes part of the graph, or chooses it, and must be the same on all hosts. What a loader
draws for its rows must not.
"""

import hashlib
import random
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from airflow_provider_rayxla.upstream.lightning import loops


def seed_from(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4], "little")


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def share(trainer: Any, shared_seed: int, undo: ExitStack) -> None:
    """By position, so that a resumed run draws the same."""

    def seed(owner: object) -> None:
        seed_host(seed_from(shared_seed, owner, trainer.current_epoch, loops.batches_taken(trainer)))

    seed_host(seed_from(shared_seed))
    loops.around_fetching(trainer, partial(seed, trainer.global_rank), partial(seed, "all"), undo)
