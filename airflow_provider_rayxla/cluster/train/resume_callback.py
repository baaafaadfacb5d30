"""What Lightning's checkpoint leaves out and an exact resume needs: each rank's own state."""

import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from airflow_provider_rayxla.checkpoints.snapshots import snapshot
from airflow_provider_rayxla.cluster.train import loggers, user_checkpoints
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.train.changed_state import ChangedState
from airflow_provider_rayxla.distributed import control, process, shards
from airflow_provider_rayxla.protocol.checkpoint import Mixing
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.upstream.lightning import logged_values, loops

KEY = "rayxla"
_ALL_RANKS = 2**32 - 1


def _metrics(module: LightningModule) -> dict[str, Metric]:
    return {name: metric for name, metric in module.named_modules() if isinstance(metric, Metric)}


def _generators(trainer: Trainer) -> list[torch.Generator]:
    """Those that the user gave to a training loader or to its sampler."""
    loaders = loops.training_loaders(trainer)
    batchers = [getattr(loader, "batch_sampler", None) for loader in loaders]
    owners: list[Any] = [*loaders, *(getattr(owner, "sampler", None) for owner in (*loaders, *batchers))]
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]


def _of_rank(trainer: Trainer, content: Json) -> Json:
    """XLA's generator is not here: the strategies seed it from the epoch and the batch."""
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
        "metrics": {
            name: logged_values.save_metric(metric) for name, metric in _metrics(trainer.lightning_module).items()
        },
        "logged": dict(trainer.callback_metrics),
    }


def _seed(*key: int) -> int:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


class Resuming(Callback):
    """Gives each rank random numbers of its own, and after a resume exactly those that it would have drawn next."""

    _changes: ChangedState

    def __init__(self, attempt: Attempt) -> None:
        self.start, self.say, self.of_script = attempt.start, attempt.link.say, bool(attempt.spec.model.script)
        self.keeps_order = attempt.mixing == Mixing() or (attempt.mixing is not None and not attempt.spec.shuffle)
        self.retried = attempt.number > 1
        # A script may have seeded itself.
        self.seed = control.broadcast("the seed", torch.initial_seed()) if self.of_script else attempt.spec.seed
        # The hosts of one mesh run one program, so what they draw for it must be the same.
        self._stream = 0 if process.current().spans_hosts else attempt.link.rank
        self._saved: Json | None = None
        self._own: Json | None = None
        self._totals: Json = {}
        self._loads_late = False

    def capture(self, trainer: Trainer, content: Json, *, epoch_end: bool) -> Json:
        """Our entry for the checkpoint whose other `content` this is."""
        own = {**_of_rank(trainer, content), "changes": self._changes.capture()}
        on_host = snapshot(own, lambda tensor, _: shards.whole(tensor), "the state of the data loader")
        ranks = control.gather("saving a checkpoint", on_host)
        loggers.flush(trainer)
        files = {"logged_rows": loggers.count_rows(trainer), "folders": user_checkpoints.folders(trainer)}
        return {KEY: {"epoch_end": epoch_end, "ranks": ranks, "pruned": self._changes.capture_pruning(), **files}}

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: Json) -> None:
        # Without our entry it is a stock checkpoint, or one that a finder has put back.
        if KEY in checkpoint:
            self._take(trainer, checkpoint)
        if self._loads_late:
            self._loads_late = False
            self._prepare(trainer)

    def _take(self, trainer: Trainer, checkpoint: Json) -> None:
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
        # Not earlier: the model's weights and a DataModule's random split must come out the same on all ranks.
        if trainer.world_size > 1 or not self.of_script:
            _seed(self.seed, self._stream)
        self._changes = ChangedState(trainer)
        loops.make_loaders_repeatable(trainer, lambda epoch: _seed(self.seed, _ALL_RANKS, epoch))
        # Into a model that is split already.
        self._loads_late = bool(self.start.uri) and trainer.strategy.restore_checkpoint_after_setup
        if not self._loads_late:
            self._prepare(trainer)

    def _prepare(self, trainer: Trainer) -> None:
        if changes := self._saved_changes():
            self._changes.prepare(changes)
        if self.retried:
            loggers.continue_tables(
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
                logged_values.restore_metric(metric, state)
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
