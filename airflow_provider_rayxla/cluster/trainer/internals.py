"""Every use of Lightning's private API by the jobs. Each name is also listed in `xla/private_names.py`."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities import data
from lightning.fabric.utilities.data import AttributeDict
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.core.mixins import hparams_mixin
from lightning.pytorch.utilities import parsing
from lightning.pytorch.utilities.seed import isolate_rng
from torch.nn.utils.prune import BasePruningMethod

from airflow_provider_rayxla.xla import private_names

C = TypeVar("C")

# Every process that builds a Trainer for a job imports this module first.
private_names.require_for_trainers()


@contextmanager
def never_copying(values: Iterable[Any]) -> Iterator[None]:
    """`save_hyperparameters` deep-copies every constructor argument, which would give each worker its own gigabytes."""
    shared = {id(value): value for value in values}
    patched = SimpleNamespace(copy=copy.copy, deepcopy=lambda value: copy.deepcopy(value, dict(shared)))
    parsing.copy = hparams_mixin.copy = patched  # type: ignore[assignment]
    try:
        yield
    finally:
        parsing.copy = hparams_mixin.copy = copy


def hide_hyperparameters(module: Any, values: Iterable[Any]) -> None:
    """Keep values readable as `self.hparams.name`, but out of what Lightning pickles, logs and saves."""
    ids = {id(value) for value in values}
    hidden = {name: value for name, value in module.hparams.items() if id(value) in ids}

    class WithHidden(AttributeDict):
        def __missing__(self, name: str) -> Any:
            return hidden[name]

        def get(self, name: str, default: Any = None) -> Any:
            return hidden[name] if name in hidden else super().get(name, default)

    if hidden:
        module._hparams = WithHidden({name: value for name, value in module.hparams.items() if name not in hidden})
        module._hparams_initial = AttributeDict(module._hparams)


def _after(owner: Any, method: str, action: Callable[[], None]) -> None:
    original = getattr(owner, method)

    def followed(*args: Any) -> None:
        original(*args)
        action()

    setattr(owner, method, followed)


def after_each_batch(trainer: Any, action: Callable[[], None]) -> None:
    """Later than any callback: validation has run, schedulers have stepped and the counters are complete."""
    _after(trainer.fit_loop.epoch_loop, "on_advance_end", action)


def after_each_epoch(trainer: Any, action: Callable[[], None]) -> None:
    """Later than any callback: plateau schedulers and early stopping have seen the epoch's metrics."""
    _after(trainer.fit_loop, "on_advance_end", action)


def around_each_fetch(trainer: Any, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Around the wait for a training batch, and nothing else. The profiler gets the same two calls."""
    _after(trainer.fit_loop.epoch_loop, "_on_before_fetch", before)
    _after(trainer.fit_loop.epoch_loop, "_on_after_fetch", after)


def before_train_end(trainer: Any, action: Callable[[], None]) -> None:
    """Earlier than any callback's `on_train_end`."""
    end = trainer.fit_loop.on_run_end

    def preceded() -> None:
        action()
        end()

    trainer.fit_loop.on_run_end = preceded


def end_even_if_done(trainer: Any) -> None:
    """Resumed at its last step, a run would skip `on_train_end`, where SWA for one puts its average in the model."""
    loop, run = trainer.fit_loop, trainer.fit_loop.run

    def at_least_the_end() -> None:
        loop.run = run
        loop.setup_data()
        if not loop.skip:
            run()
            return
        loop.reset()
        loop.on_run_start()
        loop.on_run_end()

    loop.run = at_least_the_end


def around_prepare_data(trainer: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    prepare = trainer._data_connector.prepare_data

    def within() -> None:
        with context():
            prepare()

    trainer._data_connector.prepare_data = within


def open_writer(logger: Any) -> Any:
    """A TensorBoard logger's writer, if it has one. Asking for `experiment` would make one."""
    return logger._experiment


def is_tuning(trainer: Any) -> bool:
    """Whether this `fit` is a `Tuner`'s, which ends before the first epoch."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def callbacks_of(trainer: Any, *kinds: type[C]) -> list[C]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def found_batch_sizes(trainer: Any) -> dict[str, int]:
    names = (finder._batch_arg_name for finder in callbacks_of(trainer, BatchSizeFinder))
    return {name: int(parsing.lightning_getattr(trainer.lightning_module, name) or 0) for name in names}


def set_batch_sizes(trainer: Any, sizes: dict[str, int]) -> None:
    for name, size in sizes.items() if callbacks_of(trainer, BatchSizeFinder) else ():
        parsing.lightning_setattr(trainer.lightning_module, name, size)


def pruned_tensors(layer: Any) -> list[str]:
    return [hook._tensor_name for hook in layer._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)]


def continue_averaging(swa: Any, trainer: Any, *, mid_epoch: bool) -> None:
    """SWA sets itself up at an epoch's start, which a run resumed in mid-epoch or at its very end does not pass."""
    swa._accumulate_grad_batches = trainer.accumulate_grad_batches
    if mid_epoch and swa._scheduler_state is not None:
        swa.on_train_epoch_start(trainer, trainer.lightning_module)


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    """What `save_checkpoint` would write. That method has no way to hand the dict to another thread."""
    return dict(trainer._checkpoint_connector.dump_checkpoint(False))


def position(trainer: Any) -> tuple[int, int]:
    """The epoch, and how many of its batches have been taken."""
    return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.ready


def stops_early(trainer: Any) -> bool:
    """`should_stop` alone does not end a run that has yet to reach `min_epochs`."""
    return bool(trainer.should_stop and trainer.fit_loop._can_stop_early)


def training_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _draw_by_epoch(wrapper: Any, seed_with: Callable[[int], int]) -> None:
    """Lightning shares out a custom sampler by letting every rank draw its whole order, and trusts them to agree."""
    draw, inner = wrapper.dataset.reset, wrapper.dataset._sampler

    def seeded() -> None:
        with isolate_rng(include_cuda=False):
            seed = seed_with(wrapper.epoch)
            if isinstance(getattr(inner, "generator", None), torch.Generator):
                inner.generator.manual_seed(seed)
            draw()

    wrapper.dataset.reset = seeded


def make_loaders_repeatable(trainer: Any, seed_with: Callable[[int], int]) -> None:
    """Make the training loaders' order depend on the epoch alone, and restore their states wherever a run resumes.

    `seed_with(epoch)` seeds the global generators alike on all ranks, and returns the seed.
    """
    loop, load = trainer.fit_loop, trainer.fit_loop._load_combined_loader_states

    def prepare() -> None:
        for loader in training_loaders(trainer):
            batcher = loader if getattr(loader, "batch_sampler", None) is None else loader.batch_sampler
            if isinstance(sampler := getattr(batcher, "sampler", None), DistributedSamplerWrapper):
                _draw_by_epoch(sampler, seed_with)
            # A loader winds forward as soon as it is iterated, which Lightning does before it gives the epoch.
            data._set_sampler_epoch(loader, trainer.current_epoch)
        # Lightning restores a state in mid-epoch only, but a loader's generator matters at an epoch's end too.
        restarting, loop._restarting = loop._restarting, True
        load()
        loop._restarting = restarting

    loop._load_combined_loader_states = prepare


def continue_undisturbed(trainer: Any, *, mid_epoch: bool) -> None:
    """Switch off Lightning's guesses about where a checkpoint was taken; ours are taken between batches or epochs.

    Left on, they skip a plateau scheduler's step, reuse an iterator made before `set_epoch`, or spend an empty epoch.
    """
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for loop in (epoch, epoch.val_loop):
        loop.restarting = False
        loop.reset_restart_stage()
    fit._restarting = False
    if mid_epoch:
        # Once, the epoch starts without setting its counters back.
        epoch.reset = lambda: delattr(epoch, "reset")
    else:
        fit._resuming_from_checkpoint = False
        fit.reset_restart_stage()


def _running_totals(trainer: Any) -> dict[str, Any]:
    return {
        key: item for key, item in trainer.fit_loop.epoch_loop._results.items() if item.is_tensor and item.meta.on_epoch
    }


def save_running_totals(trainer: Any) -> dict[str, Any]:
    """What `self.log(..., on_epoch=True)` has summed in this epoch. Schedulers and early stopping may depend on it."""
    return {
        key: (item.value.item(), int(getattr(item, "cumulated_batch_size", 0)))
        for key, item in _running_totals(trainer).items()
    }


def add_running_totals(trainer: Any, saved: dict[str, Any]) -> None:
    """Add saved totals to those that exist by now, and take them out of `saved`."""
    for key, item in _running_totals(trainer).items():
        if key in saved:
            value, rows = saved.pop(key)
            extreme = item.meta.is_max_reduction or item.meta.is_min_reduction
            item.value = (
                item.meta.reduce_fx(item.value, torch.full_like(item.value, value)) if extreme else item.value + value
            )
            if item.meta.is_mean_reduction:
                item.cumulated_batch_size = item.cumulated_batch_size + rows


def forget_how_values_were_logged(trainer: Any) -> None:
    """Lightning refuses a name that is logged with other options than before, in a pass that we had no part in."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results.clear()


def logged_objects(trainer: Any) -> dict[str, Any]:
    """The torchmetrics objects that were given to `self.log`, under each name that their values get."""
    training, found = trainer.fit_loop.epoch_loop, dict[str, Any]()
    for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop):
        for item in loop._results.values():
            if not item.is_tensor:
                found |= dict.fromkeys(loop._results._forked_name(item, on_step=False), item.value)
    return found


def save_metric(metric: Any) -> dict[str, Any]:
    """A torchmetrics object's whole state, which its `state_dict` leaves out."""
    states = {name: list(s) if isinstance(s, list) else s.clone() for name, s in metric.metric_state.items()}
    return {**states, "_update_count": metric._update_count}


def restore_metric(metric: Any, saved: dict[str, Any]) -> None:
    for name, state in saved.items():
        setattr(metric, name, state)
    metric._computed = None
