"""Python's, NumPy's and PyTorch's generators on the hosts of one mesh.

Random numbers that the model draws on the host become part of the graph, or choose its branches, so they must be the
same on all hosts. Those that a loader draws for its rows must differ.
"""

import hashlib
from contextlib import ExitStack
from functools import partial

from lightning.pytorch import Trainer

from airflow_provider_rayxla.distributed.seeds import seed_host
from airflow_provider_rayxla.upstream.lightning import loops


def seed_from(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4], "little")


def share(trainer: Trainer, shared_seed: int, undo: ExitStack) -> None:
    """Seed by rank while a batch is fetched, and alike otherwise. The seeds follow the position, as a resume needs."""

    def seed(owner: object) -> None:
        seed_host(seed_from(shared_seed, owner, trainer.current_epoch, loops.batches_taken(trainer)))

    seed_host(seed_from(shared_seed))
    loops.around_each_fetch(trainer, partial(seed, trainer.global_rank), partial(seed, "all"), undo)
