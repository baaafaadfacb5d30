"""Building a model that does not fit the host, with the very weights that it would get if it did.

Every operation runs as usual, and is noted with the state of the generator. Past a budget the oldest weights are
dropped. They are computed again if something touches them, and one at a time when the model is split.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from airflow_provider_rayxla.upstream import pytorch

_BUDGET_BYTES = 64 << 20
_SMALL_BYTES = 1 << 20


def _is_plain(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.device.type == "cpu" and value.layout is torch.strided
    return plain and not (value.is_quantized or value.is_conj() or value.is_neg())


@dataclass(frozen=True)
class _Step:
    operation: Any
    arguments: tuple[Any, Any]
    generators: list[tuple[torch.Generator, Tensor]]
    default_dtype: torch.dtype

    def run(self, own: torch.UntypedStorage | None) -> Any:
        args, kwargs = tree_map_only(_View, lambda view: view.compute(own), self.arguments)
        now, dtype = [(one, one.get_state()) for one, _ in self.generators], torch.get_default_dtype()
        try:
            torch.set_default_dtype(self.default_dtype)
            for generator, state in self.generators:
                generator.set_state(state)
            return self.operation(*args, **kwargs)
        finally:
            torch.set_default_dtype(dtype)
            for generator, state in now:
                generator.set_state(state)


def _replay(steps: tuple[_Step, ...]) -> torch.UntypedStorage:
    """The first step makes the memory, and the others write to it."""
    with torch.no_grad():
        storage: torch.UntypedStorage = steps[0].run(None).untyped_storage()
        for step in steps[1:]:
            step.run(storage)
    return storage


class _View:
    """A tensor as it was at one moment. Without `steps`, it is part of the memory that its own step writes to."""

    def __init__(self, tensor: Tensor, steps: tuple[_Step, ...]) -> None:
        self.steps, self.dtype = steps, tensor.dtype
        self.geometry: Any = tensor.storage_offset(), tensor.shape, tensor.stride()

    def compute(self, own: Any = None) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(_replay(self.steps) if self.steps else own, *self.geometry)


@dataclass
class _Memory:
    steps: tuple[_Step, ...]
    dropped: bool = False


class Deferred(TorchDispatchMode):
    """Enter `recording` as often as needed, and call `finish` before anything else touches the model."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # In the order of their last use.
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self._parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.has_dropped = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A strategy may be made in a driver. What was recorded there is of no use in another process.
        return Deferred, ()

    @contextmanager
    def recording(self) -> Iterator[None]:
        make = nn.Parameter.__new__

        def noted(*args: Any, **kwargs: Any) -> Tensor:
            parameter: Tensor = make(*args, **kwargs)
            self._parameters[id(parameter)] = parameter
            return parameter

        # Not PyTorch's hook for the registration of parameters, which a copy of a layer passes by.
        with mock.patch.object(nn.Parameter, "__new__", noted), self:
            yield

    def _memory(self, value: Any) -> _Memory | None:
        return self._memories.get(value.untyped_storage()) if _is_plain(value) else None

    def _bring_back(self, storage: torch.UntypedStorage) -> None:
        memory = self._memories[storage] = self._memories.pop(storage)
        if memory.dropped:
            made = _replay(memory.steps)
            storage.resize_(made.nbytes()).copy_(made)
            memory.dropped = False

    def _drop_oldest(self, in_use: list[torch.UntypedStorage]) -> None:
        held = [storage for storage, memory in self._memories.items() if not memory.dropped]
        if sum(storage.nbytes() for storage in held) <= _BUDGET_BYTES:
            return
        # Only a parameter's. Other tensors are copied in a way that no dispatch mode sees.
        of_parameters = {one.untyped_storage() for one in self._parameters.values() if _is_plain(one)}
        held = [storage for storage in held if storage in of_parameters]
        size = sum(storage.nbytes() for storage in held)
        for storage in held:
            if size > _BUDGET_BYTES and storage not in in_use:
                size -= storage.nbytes()
                storage.resize_(0)
                self._memories[storage].dropped = self.has_dropped = True

    def _forget_what_numpy_shares(self) -> None:
        for storage in [storage for storage in self._memories if not storage.resizable()]:
            del self._memories[storage]

    def _step(self, operation: Any, arguments: tuple[Any, Any], own: torch.UntypedStorage | None) -> _Step | None:
        """None if it reads a large tensor that cannot be computed again."""
        leaves = tree_leaves(arguments)
        unknown = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not self._memory(leaf)]
        if not all(_is_plain(leaf) and leaf.nbytes < _SMALL_BYTES for leaf in unknown):
            return None

        def noted(tensor: Tensor) -> Any:
            if memory := self._memory(tensor):
                return _View(tensor, () if tensor.untyped_storage() is own else memory.steps)
            return tensor.detach().clone()

        draws = torch.Tag.nondeterministic_seeded in operation.tags
        generators = [leaf for leaf in leaves if isinstance(leaf, torch.Generator)] or [torch.default_generator]
        states = [(generator, generator.get_state()) for generator in generators if draws]
        return _Step(operation, tree_map_only(Tensor, noted, arguments), states, torch.get_default_dtype())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        self._forget_what_numpy_shares()
        in_use = []
        for tensor in tree_leaves(arguments):
            if self._memory(tensor):
                in_use.append(tensor.untyped_storage())
                self._bring_back(in_use[-1])
        self._drop_oldest(in_use)
        written = tree_leaves(pytorch.written_by(func, *arguments))
        known = [tensor.untyped_storage() for tensor in written if self._memory(tensor)]
        simple = len(written) == len(known) == 1 and torch.Tag.inplace_view not in func.tags
        step = self._step(func, arguments, known[0] if known else None) if simple or not written else None
        result = func(*args, **arguments[1])
        for storage in known:
            if step:
                self._memories[storage].steps += (step,)
            else:
                self._memories.pop(storage, None)
        if step and not written and self._is_new_and_large(result, arguments):
            self._memories[result.untyped_storage()] = _Memory((step,))
        return result

    def _is_new_and_large(self, result: Any, arguments: Any) -> bool:
        if not _is_plain(result) or result.untyped_storage().nbytes() < _SMALL_BYTES:
            return False
        read = (leaf.untyped_storage() for leaf in tree_leaves(arguments) if _is_plain(leaf))
        return not any(storage is result.untyped_storage() for storage in read)

    def finish(self, module: nn.Module) -> dict[Tensor, Callable[[], Tensor]]:
        """Put the module's dropped parameters on the meta device, and give the function that computes each."""
        waiting: dict[Tensor, Callable[[], Tensor]] = {}
        for parameter in module.parameters():
            if (memory := self._memory(parameter)) and memory.dropped:
                waiting[parameter] = _View(parameter, memory.steps).compute
                pytorch.replace_content(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
        # What is still alive belongs to something else, such as a model that is kept in a list.
        for storage in list(self._memories):
            self._bring_back(storage)
        self._memories.clear()
        return waiting
