"""Letting a Trainer, whatever its strategy, take a model that was built on the meta device."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from airflow_provider_rayxla.strategies.blank_weights import BlankWeights


def _before(strategy: Any, method: str, action: Callable[..., None]) -> None:
    def preceded(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action(*args)
        return original(*args, **kwargs)

    setattr(strategy, method, partial(preceded, getattr(strategy, method)))


def accept(strategy: Any) -> None:
    blanks = BlankWeights()

    def fill(*_: Any) -> None:
        with getattr(strategy, "building", nullcontext)():
            blanks.fill(strategy.lightning_module)

    def load(checkpoint: Any, *_: Any) -> None:
        fill()
        blanks.loaded(checkpoint["state_dict"])

    _before(strategy, "setup", fill)
    _before(strategy, "load_model_state_dict", load)
    for stage in ("train", "validation", "test", "predict"):
        _before(strategy, f"on_{stage}_start", blanks.check)
