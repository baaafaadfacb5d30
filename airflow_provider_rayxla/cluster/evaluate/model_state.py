"""Putting a model's own attributes back to what they were before a test, so that it can be tested again.

A step may append to a list, add to a number or update a metric that no hook resets.
"""

from typing import Any

from lightning.pytorch import LightningModule

from airflow_provider_rayxla.upstream.attributes import copied

_STOCK_ATTRIBUTES = vars(LightningModule()).keys() - {"_buffers"}


class ModelState:
    """The attributes of a model's modules and of its callbacks, as they are now."""

    def __init__(self, model: LightningModule, callbacks: list[Any]) -> None:
        self._layers = {id(owner) for owner in (*model.modules(), *callbacks)}
        # PyTorch's own layers keep nothing between batches in evaluation mode.
        owners = (one for one in (*model.modules(), *callbacks) if not type(one).__module__.startswith("torch.nn."))
        self._saved = [(owner, self._copies(vars(owner))) for owner in owners]

    def _copies(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: copied(attributes[name], self._layers) for name in attributes.keys() - _STOCK_ATTRIBUTES}

    def restore(self) -> None:
        for owner, saved in self._saved:
            for name in vars(owner).keys() - saved.keys() - _STOCK_ATTRIBUTES:
                del vars(owner)[name]
            vars(owner).update(self._copies(saved))
