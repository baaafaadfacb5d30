"""Running `collate` in several processes, which PyTorch's DataLoader starts, keeps in order and watches."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from airflow_provider_rayxla.distributed.seeds import seed_host
from airflow_provider_rayxla.protocol.errors import RayXLAError, UserCodeError
from airflow_provider_rayxla.usercode.building import as_typed

Work = tuple[int, Any]


class _Making:
    def __init__(self, make: Callable[[int, Any], Any], key: list[int]) -> None:
        self.make, self.key = make, key

    def __getitem__(self, work: Work) -> tuple[Any, Any]:
        # Seed by the step, so that a collate that uses the global generators makes the same batch in any process.
        seed_host(int(np.random.SeedSequence([*self.key, work[0]]).generate_state(1)[0]))
        try:
            batch = self.make(*work)
            # Pickled here, since the queue's own thread would only print an error and leave the run waiting.
            return None, bytes(ForkingPickler.dumps(batch))
        except Exception as error:
            return as_typed(error, " in collate").to_json(), None


def _as_it_is(made: Any) -> Any:
    return made


def in_processes(make: Callable[[int, Any], Any], work: Iterable[Work], count: int, key: list[int]) -> Iterator[Any]:
    """`make(step, columns)` for each piece of work, in order."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader: Any = DataLoader(
            _Making(make, key),  # type: ignore[arg-type]
            batch_size=None,
            sampler=work,
            num_workers=count,
            collate_fn=_as_it_is,
            multiprocessing_context="fork",
            # Without a generator of its own, the loader would advance the global one, which the model uses.
            generator=torch.Generator(),
        )
        made = iter(loader)
    try:
        for error, batch in made:
            if error:
                raise RayXLAError.from_json(error)
            yield ForkingPickler.loads(batch)
    except (RuntimeError, EOFError, ConnectionError, FileNotFoundError) as error:
        raise UserCodeError(
            "A process that runs collate died, as after a crash in a library or for lack of memory or of room in "
            f"/dev/shm. Lower collate_workers, or look for the row that it fails on. {error}"
        ) from None
