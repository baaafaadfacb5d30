"""Building a model that does not fit the host, with the same weights that it would get if it did.

The initial weights come from ordinary PyTorch code: the layers' constructors in `configure_model`, or, for a model
that was made on the meta device, their `reset_parameters`. A `ModelBuilder` runs either under one recorder.

Every operation runs as usual, and is recorded with its RNG state. Past a memory budget the oldest weights are dropped.
They are computed again if something uses them, and one at a time when the model is split over the devices.
"""

import math
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn

from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.upstream import pytorch
from airflow_provider_rayxla.upstream.lightning import trainers
from airflow_provider_rayxla.upstream.pytorch import TorchDispatchMode, tree_leaves, tree_map_only

_BUDGET_BYTES = 64 << 20
_SMALL_BYTES = 1 << 20


def _is_plain(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter) and value.device.type == "cpu" and value.layout is torch.strided
    return plain and not (value.is_quantized or value.is_conj() or value.is_neg())


@dataclass(frozen=True)
class _Step:
    """One recorded operation, with all that is needed to run it again."""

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
    """Compute a storage again. The first step allocates it, and the others write to it."""
    with torch.no_grad():
        storage: torch.UntypedStorage = steps[0].run(None).untyped_storage()
        for step in steps[1:]:
            step.run(storage)
    return storage


class _View:
    """A tensor as it was at one moment. Without `steps`, it is a view of the storage that is being replayed."""

    def __init__(self, tensor: Tensor, steps: tuple[_Step, ...]) -> None:
        self.steps, self.dtype = steps, tensor.dtype
        self.geometry: Any = tensor.storage_offset(), tensor.shape, tensor.stride()

    def compute(self, own: Any = None) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(_replay(self.steps) if self.steps else own, *self.geometry)


@dataclass
class _Memory:
    """The steps that gave a storage its content, and whether that content has been freed."""

    steps: tuple[_Step, ...]
    dropped: bool = False


class _Recorder(TorchDispatchMode):
    """Records the operations that make large tensors, and frees parameters to stay within the budget."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # In the order of their last use.
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self._parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.has_dropped = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A strategy may be made in a driver. What was recorded there is of no use in another process.
        return _Recorder, ()

    def note_parameter(self, parameter: Tensor) -> None:
        self._parameters[id(parameter)] = parameter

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
        # Only parameters are dropped. Other tensors can be copied in a way that no dispatch mode sees.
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
        """The record of an operation, or None if it reads a large tensor that cannot be computed again."""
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


def _own_tensors(layer: nn.Module) -> dict[str, Any]:
    options: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return dict(chain(layer.named_parameters(**options), layer.named_buffers(**options)))


def _marked(blank: Any) -> Any:
    """A tensor like `blank` on the CPU, filled with a marker value that no initialization would leave there."""
    plain = blank.is_floating_point() or blank.is_complex() or blank.dtype is torch.bool
    content = torch.full(blank.shape, math.nan if plain else torch.iinfo(blank.dtype).max, dtype=blank.dtype)
    return torch.nn.Parameter(content, blank.requires_grad) if isinstance(blank, torch.nn.Parameter) else content


def _is_marked(tensor: Any) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool((tensor == (True if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max)).all())


def _innermost_first(layer: nn.Module, seen: dict[Any, None]) -> dict[Any, None]:
    for child in layer.children():
        if child not in seen:
            _innermost_first(child, seen)
    return seen.setdefault(layer) or seen


def _initialize_meta_tensors(model: nn.Module) -> list[list[str]]:
    """Run each layer's `reset_parameters`, in the order in which the constructors would have run them.

    Returns the names of each tensor that none of them has set.
    """
    made: dict[Any, Any] = {}
    doubtful, holding = [], set[Any]()
    for layer in _innermost_first(model, {}):
        own = _own_tensors(layer)
        blanks = {name: tensor for name, tensor in own.items() if tensor.is_meta}
        if not blanks and holding.isdisjoint(layer.children()):
            continue
        holding.add(layer)
        # A weight that is tied to an earlier layer's, or was never on the meta device, keeps its values.
        fresh = {name: _marked(tensor) for name, tensor in own.items()}
        for name, tensor in fresh.items():
            setattr(layer, name, tensor)
        if reset := pytorch.initializer_of(layer):
            with torch.no_grad():
                reset()
        for name, tensor in own.items():
            if name in blanks and tensor not in made:
                made[tensor] = getattr(layer, name)
                vars(made[tensor]).update(vars(tensor))
                if _is_marked(made[tensor]):
                    doubtful.append(made[tensor])
            setattr(layer, name, made.get(tensor, tensor))
    names = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return [[name for name, other in names if other is one] for one in doubtful if _is_marked(one)]


class ModelBuilder:
    """Gives a model its initial weights. With `saves_memory`, they are never all on the host at once."""

    def __init__(self, *, saves_memory: bool = False) -> None:
        self._saves_memory = saves_memory
        self._recorder = _Recorder()
        # The tensors from the meta device that have no values yet. A tied one has several names.
        self._unset: list[list[str]] = []

    @property
    def has_dropped(self) -> bool:
        """Whether the model has been too large for the budget."""
        return self._recorder.has_dropped

    @contextmanager
    def building(self) -> Iterator[None]:
        """Make layers within this block, as often as needed. Call `finish` before anything else uses the model."""
        if self._saves_memory:
            with pytorch.on_new_parameter(self._recorder.note_parameter), self._recorder:
                yield
        else:
            yield

    def fill(self, model: nn.Module) -> None:
        """Give memory and initial values to the tensors that were made on the meta device."""
        if any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
            with self.building():
                self._unset = _initialize_meta_tensors(model)

    def loaded(self, names: Container[str]) -> None:
        """Note that a checkpoint gives values to the tensors with these names."""
        self._unset = [tied for tied in self._unset if not any(name in names for name in tied)]

    def check(self) -> None:
        """Raise if a tensor from the meta device got its values neither from `fill` nor from a checkpoint."""
        if self._unset:
            raise ConfigurationError(
                f"{name_some([tied[0] for tied in self._unset])} were built on the meta device, and nothing gave them "
                "values. Set them in a reset_parameters method of their layer, or build the model in configure_model."
            )

    def finish(self, module: nn.Module) -> dict[Tensor, Callable[[], Tensor]]:
        """Put the module's dropped parameters on the meta device, and return a function that computes each."""
        return self._recorder.finish(module)


class SplitsModel:
    """A base of the strategies that split the model, and so can take its weights one at a time."""

    @cached_property
    def builder(self) -> ModelBuilder:
        return ModelBuilder(saves_memory=True)


def accept_meta_models(strategy: Strategy) -> None:
    """Let a Trainer, whatever its strategy, take a model that was made on the meta device."""
    plain = ModelBuilder()

    def builder() -> ModelBuilder:
        return strategy.builder if isinstance(strategy, SplitsModel) else plain

    def fill() -> None:
        assert strategy.lightning_module is not None
        builder().fill(strategy.lightning_module)

    def load(weights: Container[str]) -> None:
        fill()
        builder().loaded(weights)

    trainers.before_weights_are_used(strategy, setup=fill, load=load, start=lambda: builder().check())
