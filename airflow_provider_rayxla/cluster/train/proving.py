"""Choosing a few inputs from the first batch, and recording with each checkpoint what the model answers for them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from airflow_provider_rayxla.checkpoints import proofs
from airflow_provider_rayxla.checkpoints.snapshots import pickle_on_host
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.distributed import control, shards, solo
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.upstream import modules

# A larger model would take too long on a CPU. One that is saved in shards may not fit one host at all.
_MOST_BYTES = {"file": 1 << 30, "sharded": 64 << 20}
_MOST_ROWS = 32
# The rows are fewer if they, or the model, are large. Inputs that cannot be cut to fewer rows may be larger.
_WANTED_INPUT_BYTES, _MOST_INPUT_BYTES = 64 << 10, 4 << 20
_WANTED_ROWS_TIMES_WEIGHTS = 2e8
_MOST_LAYERS = 8


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(value, Tensor, lambda tensor: found.append(tensor) or tensor, allow_frozen=True)  # type: ignore[func-returns-value]
    return found


def _first_rows(value: Any, rows: int, kept: int) -> Any:
    """Cut whatever has one entry for each of the `rows`."""
    if isinstance(value, Tensor | np.ndarray):
        cut = value[:kept] if value.shape[:1] == (rows,) else value
        return cut.clone() if isinstance(cut, Tensor) else cut
    if type(value) is list and len(value) == rows and rows > _MOST_LAYERS:
        return value[:kept]
    if type(value) in (list, tuple):
        return type(value)(_first_rows(item, rows, kept) for item in value)
    if type(value) is dict:
        return {key: _first_rows(item, rows, kept) for key, item in value.items()}
    return apply_to_collection(value, Tensor, _first_rows, rows, kept, allow_frozen=True)


def _layers(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The children that have weights. A list or a dict of layers is never called itself, so its members count."""
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            found |= _layers(child, f"{prefix}{name}.")
        elif not isinstance(child, Metric) and next(child.parameters(), None) is not None:
            found[prefix + name] = child
    return found


class _Hook:
    """A forward hook whose copy does nothing, since a step or a callback may copy the model."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self.action = action

    def __reduce__(self) -> Any:
        return _Hook, ()

    def __call__(self, *args: Any) -> None:
        # A compiled model would keep what is done here in its graph.
        if self.action and not torch.compiler.is_compiling():
            self.action(*args)


class Proving(Callback):
    """The inputs are for `predict_step`. If that does not take a training batch, they are those that the model's
    `forward`, or else its layers, got in the first step. No other step is ever called, since those have side effects.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        # The sets of calls to try, in order. None until the first batch, or the checkpoint to resume, has given them.
        # A predictor class has a proof of its own.
        self._candidates: list[proofs.Calls] | None = [] if attempt.spec.model.predictor else None
        self._unstable: list[str] | None = None
        self._seen: dict[str, Any] = {}
        self._hooks = ExitStack()

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: Json) -> None:
        # Watching a step may change how XLA compiles and rounds it. So a resumed run keeps its inputs.
        if self.attempt.start.own and "rayxla" in checkpoint:
            self._candidates = [checkpoint[proofs.KEY]["calls"]] if proofs.KEY in checkpoint else []

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        if self._candidates is not None:
            return
        size = sum(tensor.numel() * tensor.element_size() for tensor in modules.tensors_of(module).values())
        if size > _MOST_BYTES[self.attempt.spec.checkpoint_format]:
            self._candidates = []
            self.attempt.link.say("The model is too large to record its answers, so loading cannot check them.")
            return
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
            # Its tensors and its mode cannot be replaced for the recording.
            self._candidates = []
            self.attempt.link.say(
                "The answers of a model with TorchScript are not recorded, so loading cannot check them."
            )
            return
        predicts = is_overridden("predict_step", module)
        if predicts:
            self._note(proofs.PREDICT_STEP, module, (batch,), {})
        if self.attempt.spec.model.script or not predicts:
            for name, layer in {"": module, **_layers(module)}.items():
                self._hooks.enter_context(
                    layer.register_forward_pre_hook(_Hook(partial(self._note, name)), with_kwargs=True)
                )

    def _note(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        # Under DDP, Lightning calls the model with its `forward` replaced by the step.
        if not name and getattr(layer.forward, "__self__", None) is not layer:
            return
        if "" not in self._seen and len(self._seen) < _MOST_LAYERS:
            with suppress(Exception):
                self._seen.setdefault(
                    name, apply_to_collection((args, kwargs), Tensor, Tensor.detach, allow_frozen=True)
                )

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *args: Any) -> None:
        if self._candidates is not None:
            return
        self._hooks.close()
        seen, self._seen = apply_to_collection(self._seen, Tensor, shards.whole_result, allow_frozen=True), {}
        weights = sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))
        of_step = {name: seen.pop(name) for name in seen.keys() & {proofs.PREDICT_STEP}}
        groups = (group for group in (of_step, seen) if group)
        own = [calls for group in groups for calls in _cut_and_whole(group, weights)]
        self._candidates = control.broadcast("the inputs of the proof", own)

    def entry(self, trainer: Trainer, saved: Mapping[str, Any], on_host: Mapping[str, Any]) -> Json:
        """The proof for a checkpoint whose `state_dict` is `saved`, and `on_host` in its snapshot. All ranks call it.

        The saved weights may not be the model's current ones, as with `WeightAveraging`.
        """
        if not self._candidates:
            return {}
        tensors = {}
        for name, own in modules.tensors_of(trainer.lightning_module).items():
            is_saved = isinstance(saved.get(name), Tensor) and saved[name].shape == own.shape
            copy = on_host[name] if is_saved else shards.on_first_worker(own)
            copy = shards.on_first_worker(saved[name]) if is_saved and self._is_sharded else copy
            tensors[name] = None if copy is None else copy.to(own.dtype)
        # The model may gather from all ranks, and only rank 0 calls it here.
        with solo.alone() if trainer.world_size > 1 else nullcontext():
            return {} if self.attempt.link.rank else self._record(trainer, tensors, saved)

    def _record(self, trainer: Trainer, tensors: dict[str, Any], saved: Mapping[str, Any]) -> Json:
        host = proofs.HostModel(trainer.lightning_module, tensors, str(trainer.precision))
        names = [name for name, _ in trainer.lightning_module.named_parameters() if name in saved]
        for calls in self._candidates or ():
            # A model need not be able to predict, and that is no reason to end its training.
            with suppress(Exception), torch.random.fork_rng(devices=[]):
                entry = proofs.record(host, calls, names, self._unstable)
                self._candidates, self._unstable = [calls], entry["proof"]["unstable"]
                return {proofs.KEY: entry}
        if self._unstable is None:
            self._unstable = []
            self.attempt.link.say("The model's answers cannot be recorded on a CPU, so loading cannot check them.")
        return {}

    @property
    def _is_sharded(self) -> bool:
        return self.attempt.spec.checkpoint_format == "sharded"


def _cut_and_whole(inputs: dict[str, Any], weights: int) -> list[proofs.Calls]:
    """The calls with a few rows, and with all, since not every input can be cut. Too large ones are left out."""
    tensors = _tensors_in(inputs)
    rows = next((len(tensor) for tensor in tensors if tensor.dim()), 1)
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    kept = min(_MOST_ROWS, _WANTED_INPUT_BYTES * rows / max(size, 1), _WANTED_ROWS_TIMES_WEIGHTS / max(weights, 1))
    found = []
    for count in sorted({min(rows, max(1, int(kept))), rows}):
        if size * count <= _MOST_INPUT_BYTES * rows:
            with suppress(Exception):
                found.append({name: pickle_on_host(_first_rows(one, rows, count)) for name, one in inputs.items()})
    return found
