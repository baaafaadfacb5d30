"""Checking that a script, when it is run again to load a checkpoint, builds the model that it built for training.

A script may compute a number from its data, such as a mean, and keep it outside the weights. If the data has changed,
the old weights would be used with a new number.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_provider_rayxla.protocol.errors import DataError, name_some

KEY = "rayxla_script_settings"
# The optimizer's settings may depend on the number of workers, and no prediction depends on them.
_FOR_THE_OPTIMIZER = re.compile(r"(^|[._])lr($|[._])|learning_rate|optim|schedul|warmup|decay")
# Anything larger is taken for a timestamp, as in `self.started = time.time()`.
_TOO_LARGE = 1e9


def _floats(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, float):
        yield name, float(value)
    elif "float" in str(getattr(value, "dtype", "")) and hasattr(value, "sum") and not getattr(value, "is_meta", False):
        yield name, float(abs(value).sum())
    elif isinstance(value, Mapping) and type(value).__name__ != "DictConfig":
        for key, item in value.items():
            yield from _floats(f"{name}.{key}", item)
    elif isinstance(value, list | tuple) and value and all(isinstance(item, float) for item in value):
        yield name, math.fsum(map(abs, value))


def of(model: Any) -> dict[str, float]:
    """The floats among the model's hyperparameters and attributes, except those that loading the weights replaces."""
    given = {**{name: value for name, value in vars(model).items() if not name.startswith("_")}, **model.hparams}
    weights = {name.rpartition(".")[2] for name in model.state_dict()}
    found = (pair for name in given.keys() - weights for pair in _floats(str(name), given[name]))
    return {name: value for name, value in found if abs(value) < _TOO_LARGE and not _FOR_THE_OPTIMIZER.search(name)}


def check_when_loaded(model: Any, script: str) -> None:
    now, stock = of(model), model.on_load_checkpoint

    def on_load_checkpoint(checkpoint: dict[str, Any]) -> None:
        del model.on_load_checkpoint
        then = checkpoint.get(KEY, {})
        changed = sorted(
            name for name in now.keys() & then.keys() if not math.isclose(now[name], then[name], rel_tol=1e-4)
        )
        if changed:
            raise DataError(
                f"{script} now builds the model with another {name_some(map(repr, changed))} than it was trained with, "
                "so its results would be wrong. Give the script the data of its training again. From now on, keep "
                "what comes from the data in a buffer of that name (register_buffer), which is saved with the weights."
            )
        stock(checkpoint)

    model.on_load_checkpoint = on_load_checkpoint
