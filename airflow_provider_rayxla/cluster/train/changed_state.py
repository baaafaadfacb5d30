"""What callbacks and hooks change in the course of a run, and no `state_dict` holds.

Only changes since the start of `fit` are saved, so that edited code which resumes a checkpoint keeps its own settings.
"""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging
from torch import nn
from torch.nn.utils import prune
from torchmetrics import Metric

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.upstream import pytorch
from airflow_provider_rayxla.upstream.lightning import trainers

_UNSET = object()


def _settings(layer: nn.Module) -> Json:
    """Of a module of the user's, only floats: a flag or a count may speak of a cache that a new process lacks."""
    kinds = (float, int, bool, type(None)) if type(layer).__module__.startswith("torch.nn.") else (float,)
    own = {} if isinstance(layer, Metric) else vars(layer)
    return {"training": layer.training} | {k: v for k, v in own.items() if type(v) in kinds and not k.startswith("_")}


def _changes(now: Json, before: Json) -> Json:
    return {name: value for name, value in now.items() if before.get(name, _UNSET) != value}


class ChangedState:
    """Made at the start of `fit`, after the user's callbacks have set up."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.model = trainer, trainer.lightning_module
        self._parameters = dict(self.model.named_parameters())
        self._names = {parameter: name for name, parameter in self._parameters.items()}
        self._pruned_at_start = set(self._pruned())
        self._start = self._now()

    def _now(self) -> dict[str, Json]:
        layers = self.model.named_modules()
        return {
            "trainer": {name: getattr(self.trainer, name) for name in ("accumulate_grad_batches", "should_stop")},
            "requires_grad": {name: parameter.requires_grad for name, parameter in self._parameters.items()},
            "settings": {f"{name}.{key}": value for name, layer in layers for key, value in _settings(layer).items()},
            "groups": {
                str(index): [[self._names.get(one) for one in group["params"]] for group in optimizer.param_groups]
                for index, optimizer in enumerate(self.trainer.optimizers)
            },
        }

    def _pruned(self) -> dict[str, tuple[Any, Any]]:
        return {
            f"{owner}.{name}": (getattr(layer, f"{name}_orig"), getattr(layer, f"{name}_mask"))
            for owner, layer in self.model.named_modules()
            for name in pytorch.pruned_tensors(layer)
        }

    def capture(self) -> Json:
        """This rank's."""
        changed = {kind: _changes(now, self._start[kind]) for kind, now in self._now().items()}
        return {**changed, "batch_sizes": trainers.found_batch_sizes(self.trainer)}

    def capture_pruning(self) -> Json:
        """As large as the weights, and the same on all ranks."""
        return {name: pair for name, pair in self._pruned().items() if name not in self._pruned_at_start}

    def prepare(self, saved: Json) -> None:
        """Before the optimizers' states are loaded, and the loaders made."""
        trainers.set_batch_sizes(self.trainer, saved["batch_sizes"])
        for index, groups in saved["groups"].items():
            if all(name in self._parameters for group in groups for name in group):
                optimizer = self.trainer.optimizers[int(index)]
                members = ([self._parameters[name] for name in group] for group in groups)
                optimizer.param_groups = [{**optimizer.defaults, "params": group} for group in members]

    def restore(self, saved: Json, pruned: Json, *, own_run: bool, mid_epoch: bool) -> None:
        layers = dict(self.model.named_modules())
        for name, (original, mask) in pruned.items():
            owner, _, key = name.rpartition(".")
            parameter = getattr(layers[owner], key)
            parameter.detach().copy_(original)
            prune.custom_from_mask(layers[owner], key, mask.to(parameter.device))
        for callback in trainers.callbacks_of(self.trainer, StochasticWeightAveraging):
            trainers.continue_averaging(callback, self.trainer, mid_epoch=mid_epoch)
        for name, value in saved["requires_grad"].items():
            if name in self._parameters:
                self._parameters[name].requires_grad_(value)
        for name, value in saved["settings"].items():
            owner, _, key = name.rpartition(".")
            if owner in layers:
                setattr(layers[owner], key, value)
        for name, value in saved["trainer"].items():
            # `resume_from` a run that stopped early is a wish to go on.
            if own_run or name != "should_stop":
                setattr(self.trainer, name, value)


def skip_tuning(trainer: Trainer) -> None:
    """On a resume. A finder ends by loading a checkpoint of its own, after which Lightning has forgotten ours."""
    for callback in trainers.callbacks_of(trainer, LearningRateFinder, BatchSizeFinder):
        callback.on_fit_start = lambda *args: None  # type: ignore[method-assign]
