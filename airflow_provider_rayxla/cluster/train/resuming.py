"""What an exact resume needs and Lightning's checkpoint leaves out.

`Resuming` saves and restores each rank's own state: its RNG states, its place in the loaders and its running metrics.
`ChangedState` does so for what callbacks and hooks change during a run, such as which layers are frozen.
"""

import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torch.nn.utils import prune
from torchmetrics import Metric

from airflow_provider_rayxla.checkpoints.snapshots import snapshot
from airflow_provider_rayxla.cluster.train import history, user_checkpoints
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.distributed import control, process, shards
from airflow_provider_rayxla.distributed.seeds import seed_host
from airflow_provider_rayxla.protocol.checkpoint import Mixing
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.upstream import pytorch, torchmetrics
from airflow_provider_rayxla.upstream.lightning import logged_values, loops, trainers, user_objects

KEY = "rayxla"
# In a seed's key, this stands in the place of a rank when all ranks must draw the same numbers.
_ALL_RANKS = 2**32 - 1
_UNSET = object()


def _metrics(module: LightningModule) -> dict[str, Metric]:
    return {name: metric for name, metric in module.named_modules() if isinstance(metric, Metric)}


def _generators(trainer: Trainer) -> list[torch.Generator]:
    """The random generators that the user gave to a training loader or to its sampler."""
    loaders = loops.training_loaders(trainer)
    batchers = [getattr(loader, "batch_sampler", None) for loader in loaders]
    owners: list[Any] = [*loaders, *(getattr(owner, "sampler", None) for owner in (*loaders, *batchers))]
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]


def _state_of_rank(trainer: Trainer, content: Json) -> Json:
    """This rank's own state. XLA's RNG state is left out, because the strategies seed it for each batch."""
    name, keys, *rest = np.random.get_state()
    device = trainer.strategy.root_device
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "loaders": content["loops"]["fit_loop"]["state_dict"].get("combined_loader", []),
        "generators": [generator.get_state() for generator in _generators(trainer)],
        "totals": logged_values.save_running_totals(trainer),
        "metrics": {name: torchmetrics.save(metric) for name, metric in _metrics(trainer.lightning_module).items()},
        "logged": dict(trainer.callback_metrics),
    }


def _seed_host(*key: int) -> int:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    seed_host(seed)
    return seed


def _seed(*key: int) -> None:
    """Seed a GPU's generator too. `key` must differ between the ranks, or they would draw the same dropout masks."""
    torch.manual_seed(_seed_host(*key))


class Resuming(Callback):
    """Seeds each rank differently, and on a resume restores the state that each rank had at the checkpoint."""

    _changes: "ChangedState"

    def __init__(self, attempt: Attempt) -> None:
        self.start, self.say, self.runs_script = attempt.start, attempt.link.say, bool(attempt.spec.model.script)
        self.keeps_order = attempt.mixing == Mixing() or (attempt.mixing is not None and not attempt.spec.shuffle)
        self.retried = attempt.number > 1
        # A script may have set its own seed, which then replaces the task's.
        self.seed = control.broadcast("the seed", torch.initial_seed()) if self.runs_script else attempt.spec.seed
        # The hosts of one mesh run one SPMD program, so they must draw the same random numbers.
        self._stream = 0 if process.current().spans_hosts else attempt.link.rank
        self._saved: Json | None = None
        self._own: Json | None = None
        self._totals: Json = {}
        self._loads_late = False

    def capture(self, trainer: Trainer, content: Json, *, epoch_end: bool) -> Json:
        """Our entry for a checkpoint. `content` has Lightning's entries. All ranks must call this together."""
        own = {**_state_of_rank(trainer, content), "changes": self._changes.capture()}
        on_host = snapshot(own, lambda tensor, _: shards.whole(tensor), "the state of the data loader")
        ranks = control.gather("saving a checkpoint", on_host)
        history.flush_loggers(trainer)
        files = {"logged_rows": history.count_csv_rows(trainer), "folders": user_checkpoints.folders(trainer)}
        return {KEY: {"epoch_end": epoch_end, "ranks": ranks, "pruned": self._changes.capture_pruning(), **files}}

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: Json) -> None:
        # A checkpoint without our entry is from stock Lightning, or is one that a learning rate or batch size finder
        # reloads.
        if KEY in checkpoint:
            self._read_entry(trainer, checkpoint)
        if self._loads_late:
            self._loads_late = False
            self._prepare(trainer)

    def _read_entry(self, trainer: Trainer, checkpoint: Json) -> None:
        self._saved = checkpoint[KEY]
        assert self._saved is not None
        if self.start.own:
            user_checkpoints.follow_folders(trainer, checkpoint, self._saved.get("folders", []))
        ranks = self._saved["ranks"]
        if len(ranks) == trainer.world_size:
            self._own = ranks[trainer.global_rank]
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = ranks[trainer.global_rank]["loaders"]
        else:
            order = "" if self.keeps_order else "the order of the rows and "
            self.say(
                f"The checkpoint was written by {len(ranks)} workers, and there are {trainer.world_size} now. Training "
                f"continues from the same weights and step, but {order}"
                "the random numbers differ."
            )

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # The ranks get different seeds only now, because the initial weights and a DataModule's random split must be
        # the same on all of them.
        if trainer.world_size > 1 or not self.runs_script:
            _seed(self.seed, self._stream)
        self._changes = ChangedState(trainer)
        loops.make_loaders_repeatable(trainer, lambda epoch: _seed_host(self.seed, _ALL_RANKS, epoch))
        # A sharding strategy loads the checkpoint after this hook, into the model that it has already sharded.
        self._loads_late = bool(self.start.uri) and trainer.strategy.restore_checkpoint_after_setup
        if not self._loads_late:
            self._prepare(trainer)

    def _prepare(self, trainer: Trainer) -> None:
        if changes := self._saved_changes():
            self._changes.prepare(changes)
        if self.retried:
            history.rewind_csv_files(
                trainer, self._saved.get("logged_rows", {}) if self._saved and self.start.own else {}
            )

    def _saved_changes(self) -> Json | None:
        """None for a stock checkpoint, and for one of format 1."""
        return (self._own or self._saved["ranks"][0]).get("changes") if self._saved else None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._saved is not None:
            mid_epoch = not self._saved["epoch_end"]
            loops.continue_undisturbed(trainer, mid_epoch=mid_epoch)
            if changes := self._saved_changes():
                self._changes.restore(changes, self._saved["pruned"], own_run=self.start.own, mid_epoch=mid_epoch)
        if self.start.own and self.start.metadata and self.start.metadata.finished:
            trainer.should_stop = True
        if self._own is not None and self._saved is not None:
            self._restore(trainer, self._own, self._saved["epoch_end"])
        elif trainer.global_step:
            _seed(self.seed, self._stream, trainer.global_step)

    def _restore(self, trainer: Trainer, own: Json, epoch_end: bool) -> None:
        device = trainer.strategy.root_device
        trainer.callback_metrics.update(own["logged"])
        self._totals = {} if epoch_end else own["totals"]
        for name, metric in _metrics(trainer.lightning_module).items():
            if name in own["metrics"]:
                state = apply_to_collection(own["metrics"][name], torch.Tensor, lambda tensor: tensor.to(device))
                torchmetrics.restore(metric, state)
        for generator, state in zip(_generators(trainer), own.get("generators", []), strict=False):
            generator.set_state(state)
        random.setstate(own["python"])
        np.random.set_state(own["numpy"])
        torch.set_rng_state(own["torch"])
        if own["cuda"] is not None and device.type == "cuda":
            torch.cuda.set_rng_state(own["cuda"], device)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self._totals:
            logged_values.add_running_totals(trainer, self._totals)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._totals = {}


def _settings(layer: nn.Module) -> Json:
    """A layer's plain attributes, such as a dropout rate.

    Of the user's own modules only floats are taken. A flag or a count may describe a cache that a new process lacks.
    """
    kinds = (float, int, bool, type(None)) if type(layer).__module__.startswith("torch.nn.") else (float,)
    own = {} if isinstance(layer, Metric) else vars(layer)
    return {"training": layer.training} | {k: v for k, v in own.items() if type(v) in kinds and not k.startswith("_")}


def _changes(now: Json, before: Json) -> Json:
    return {name: value for name, value in now.items() if before.get(name, _UNSET) != value}


class ChangedState:
    """What callbacks and hooks change during a run, and no `state_dict` holds.

    It is created at the start of `fit`, after the user's callbacks have set up. Only changes since then are saved, so
    edited code that resumes a checkpoint keeps its own settings.
    """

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
        """What has changed on this rank."""
        changed = {kind: _changes(now, self._start[kind]) for kind, now in self._now().items()}
        return {**changed, "batch_sizes": trainers.found_batch_sizes(self.trainer)}

    def capture_pruning(self) -> Json:
        """The pruning masks and the original weights. They are large and equal on all ranks, so are saved once."""
        return {name: pair for name, pair in self._pruned().items() if name not in self._pruned_at_start}

    def prepare(self, saved: Json) -> None:
        """Restore batch sizes and parameter groups, before the optimizers' states load and the loaders are
        made.
        """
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
            # Whoever passes a run that stopped early as `resume_from` wants it to train further.
            if own_run or name != "should_stop":
                setattr(self.trainer, name, value)


def skip_tuning(trainer: Trainer) -> None:
    """Skip the finders on a resume. A finder ends by loading its own checkpoint, and Lightning then forgets ours."""
    for callback in trainers.callbacks_of(trainer, LearningRateFinder, BatchSizeFinder):
        user_objects.skip_on_fit_start(callback)
