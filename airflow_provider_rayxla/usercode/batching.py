"""How columns become a model's batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.usercode import building, objects
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode


def make_collate(model: ModelSpec, code: ArchivedCode | None = None) -> Callable[..., Any] | None:
    if model.collate is None:
        return None
    collate = building.resolve(model.collate, "collate", code)
    keywords = objects.keywords_for(collate, model.collate_kwargs, code, "collate_kwargs", model.lenient_arguments)
    building.check_call(collate, [*keywords, "training", "rng"], "collate_kwargs", 1)
    return partial(collate, **keywords)


@dataclass(frozen=True)
class Batching:
    """Turns columns into the batches of one rank, with the user's `collate` or else as a dict of tensors."""

    seed: int
    rank: int
    collate: Callable[..., Any] | None = None

    def __call__(self, columns: dict[str, Any], *, training: bool, epoch: int, step: int) -> Any:
        if self.collate is None:
            # A column of objects can only be one of a prediction's `keep_columns` with long ids and a null. No tensor
            # can hold those, so it is left out: a model that reads it then fails instead of getting rounded values.
            return {name: torch.from_numpy(column) for name, column in columns.items() if not column.dtype.hasobject}
        return self.collate(columns, training=training, rng=np.random.default_rng([self.seed, epoch, step, self.rank]))
