"""Giving memory and first values to a model that was built on the meta device."""

import math
from itertools import chain
from typing import Any

from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some


def _own_tensors(layer: Any) -> dict[str, Any]:
    options = {"recurse": False, "remove_duplicate": False}
    return dict(chain(layer.named_parameters(**options), layer.named_buffers(**options)))


def _marked(blank: Any) -> Any:
    """Memory with a value that no initialization leaves there."""
    import torch

    plain = blank.is_floating_point() or blank.is_complex() or blank.dtype is torch.bool
    content = torch.full(blank.shape, math.nan if plain else torch.iinfo(blank.dtype).max, dtype=blank.dtype)
    return torch.nn.Parameter(content, blank.requires_grad) if isinstance(blank, torch.nn.Parameter) else content


def _is_marked(tensor: Any) -> bool:
    import torch

    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool((tensor == (True if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max)).all())


def _innermost_first(layer: Any, seen: dict[Any, None]) -> dict[Any, None]:
    for child in layer.children():
        if child not in seen:
            _innermost_first(child, seen)
    return seen.setdefault(layer) or seen


class BlankWeights:
    """Each layer's `reset_parameters` runs, in the order in which constructors would have run them."""

    def __init__(self) -> None:
        self._unset: list[list[str]] = []

    def fill(self, model: Any) -> None:
        import torch

        if not any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
            return
        made: dict[Any, Any] = {}
        doubtful, holding = [], set[Any]()
        for layer in _innermost_first(model, {}):
            own = _own_tensors(layer)
            blanks = {name: tensor for name, tensor in own.items() if tensor.is_meta}
            if not blanks and holding.isdisjoint(layer.children()):
                continue
            holding.add(layer)
            # A weight that is tied to an earlier layer's, or was never blank, keeps its values.
            fresh = {name: _marked(tensor) for name, tensor in own.items()}
            for name, tensor in fresh.items():
                setattr(layer, name, tensor)
            # PyTorch's attention and transformer have the second name.
            if reset := getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None):
                with torch.no_grad():
                    reset()
            for name, tensor in own.items():
                if name in blanks and tensor not in made:
                    made[tensor] = getattr(layer, name)
                    vars(made[tensor]).update(vars(tensor))
                    doubtful += [made[tensor]] if _is_marked(made[tensor]) else []
                setattr(layer, name, made.get(tensor, tensor))
        names = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        self._unset = [[name for name, other in names if other is one] for one in doubtful if _is_marked(one)]

    def loaded(self, names: Any) -> None:
        self._unset = [tied for tied in self._unset if not any(name in names for name in tied)]

    def check(self) -> None:
        if self._unset:
            raise ConfigurationError(
                f"{name_some([tied[0] for tied in self._unset])} were built on the meta device, and nothing gave them "
                "values. Set them in a reset_parameters method of their layer, or build the model in configure_model."
            )
