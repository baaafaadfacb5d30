"""Lightning's loops."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.fabric.utilities import data
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities.seed import isolate_rng

from airflow_provider_rayxla.upstream.patching import around, run_after


def skip_sigterm_broadcast(trainer: Any) -> None:
    """Before each batch Lightning broadcasts a flag on the device and reads it: one device sync per step.

    The flag can never be set here, because Ray Train runs the loop off the main thread, where signals do not arrive.
    """
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def around_fetching(trainer: Any, before: Callable[[], object], after: Callable[[], object], undo: ExitStack) -> None:
    """Around the making of each training batch."""
    loop = trainer.fit_loop.epoch_loop
    around(undo, loop, "_on_before_fetch", lambda original: (original(), before()))
    around(undo, loop, "_on_after_fetch", lambda original: (original(), after()))


def batches_taken(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def evaluate_without_inference_mode(trainer: Any) -> None:
    """Weights that FSDP first gathered under it could never be trained. Lightning knows that only of its own FSDP."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def before_loops_decide(
    trainer: Any, action: Callable[[], None], by_clock: Callable[[bool], bool], undo: ExitStack, *, each_batch: bool
) -> None:
    """Run `action` between the hooks and each look at `should_stop`. `by_clock` gets a timed validation's verdict."""

    def should_validate(original: Any, *args: Any) -> bool:
        if each_batch:
            action()
        return bool(original(*args) if trainer._val_check_time_interval is None else by_clock(original(*args)))

    def followed(original: Any) -> Any:
        result = original()
        action()
        return result

    around(undo, trainer.fit_loop.epoch_loop, "_should_check_val_fx", should_validate)
    around(undo, trainer.fit_loop.epoch_loop.val_loop, "run", followed)
    around(undo, trainer.fit_loop, "on_advance_end", followed)


def after_each_batch(trainer: Any, action: Callable[[], None]) -> None:
    """Later than any callback: validation has run, schedulers have stepped and the counters are complete."""
    run_after(trainer.fit_loop.epoch_loop, "on_advance_end", action)


def after_each_epoch(trainer: Any, action: Callable[[], None]) -> None:
    """Later than any callback: plateau schedulers and early stopping have seen the epoch's metrics."""
    run_after(trainer.fit_loop, "on_advance_end", action)


def around_each_fetch(trainer: Any, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Around the wait for a training batch, and nothing else. The profiler gets the same two calls."""
    run_after(trainer.fit_loop.epoch_loop, "_on_before_fetch", before)
    run_after(trainer.fit_loop.epoch_loop, "_on_after_fetch", after)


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
