"""What XLA compiled and what it left to the CPU, and why compilations keep coming when they do."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch_xla.debug.metrics as met
from torch import Tensor

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import name_some

# Healthy runs compile in their first steps, and again around the first validation and a shorter last batch.
_WARM_UP_STEPS = 3
_TOLERATED = 6
_ONLY_COPIES = re.compile("_copy_from|_to_copy|_to_cpu|clone|detach|empty|alias|lift|_local_scalar|_propagate")
_SCALAR_READ = "aten::_local_scalar_dense"


class RecompilationWarning(UserWarning):
    """XLA keeps compiling new graphs, which can take far longer than running them."""


def _shapes(value: Any, path: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(value, Tensor):
        yield path, tuple(value.shape)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _shapes(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _shapes(item, f"{path}[{index}]")


def recorded_operations() -> int:
    """How many operations that compute something this process has recorded. Copies and transfers do not count."""
    names = (name for name in met.counter_names() if name.startswith("xla::") and not _ONLY_COPIES.search(name))
    return sum(met.counter_value(name) or 0 for name in names)


def _compilations() -> int:
    # The counter UncachedCompile will not do, because it leaves out the programs that gather a split tensor.
    data = met.metric_data("CompileTime")
    return int(data[0]) if data else 0


def _compile_seconds() -> float:
    data = met.metric_data("CompileTime")
    return float(data[1]) / 1e9 if data else 0.0


def _fallbacks() -> dict[str, int]:
    # Reading a scalar counts as a fallback in torch-xla, but is what every logged number does.
    names = (name for name in met.counter_names() if name.startswith("aten::") and name != _SCALAR_READ)
    return {name: met.counter_value(name) for name in names}


class Diagnostics:
    """Counts from its creation on. It reads host-side counters only, and never waits for the device."""

    def __init__(self) -> None:
        self._base = _compilations(), _compile_seconds(), _fallbacks()
        self._steps = self._late = self._at_step_start = 0
        self._seen: dict[str, set[tuple[int, ...]]] = {}
        self.warning: str | None = None

    def report(self) -> Json:
        compilations, seconds, fallbacks = self._base
        grown = {name: count - fallbacks.get(name, 0) for name, count in _fallbacks().items()}
        return {
            "compilations": _compilations() - compilations,
            "compile_seconds": round(_compile_seconds() - seconds, 3),
            "cpu_fallbacks": {name: count for name, count in grown.items() if count},
            "warning": self.warning,
        }

    def step_starts(self, batch: Any) -> None:
        self._at_step_start = _compilations()
        if self.warning is None:
            for path, shape in _shapes(batch, "batch"):
                self._seen.setdefault(path, set()).add(shape)

    def step_ends(self) -> None:
        self._steps += 1
        self._late += self._steps > _WARM_UP_STEPS and _compilations() > self._at_step_start
        if self._late > _TOLERATED and self.warning is None:
            self.warning = f"XLA had to compile in {self._late} of {self._steps} steps after warm-up. {self._cause()}"
            warnings.warn(self.warning, RecompilationWarning, stacklevel=1)

    def _cause(self) -> str:
        path, shapes = max(self._seen.items(), key=lambda item: len(item[1]), default=("", set()))
        if len(shapes) > 2:
            return f"The shape of {path} changes: {name_some(sorted(shapes), 3)}. Pad it to one size, or to a few."
        if fallbacks := self.report()["cpu_fallbacks"]:
            return f"Likely cause: {name_some(fallbacks)} run on the CPU, and may give shapes that depend on the data."
        return "Likely cause: a shape or a Python branch in the step that depends on the data or the step number."
