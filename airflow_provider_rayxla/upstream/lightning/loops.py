"""Subclasses of Lightning's training loops, with hooks at the points that no callback reaches.

Lightning's loops are private, and a Trainer takes no argument for them. So `install` changes the class of the loops
that a Trainer has already. The other functions install them if needed, and add to their hook lists.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities import data
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.utilities.seed import isolate_rng

T = TypeVar("T")
Action = Callable[[], object]


@dataclass
class Hooks:
    """What the two loops of one Trainer call. Each list runs in the order in which it was filled."""

    before_fetch: list[Action] = field(default_factory=list)
    after_fetch: list[Action] = field(default_factory=list)
    # These run after the user's hooks and before a loop reads `should_stop`. They get a name for the position.
    before_stop_check: list[Callable[[str], None]] = field(default_factory=list)
    after_batch: list[Action] = field(default_factory=list)
    after_epoch: list[Action] = field(default_factory=list)
    before_train_end: list[Action] = field(default_factory=list)
    # These get a value, and return the one that the loop uses in its place.
    timed_validation_filters: list[Callable[[bool], bool]] = field(default_factory=list)
    monitored_value_filters: list[Callable[[Any], Any]] = field(default_factory=list)
    # Seeds the global generators for an epoch. See `make_loaders_repeatable`.
    seed_epoch: Callable[[int], int] | None = None


def _call_each(hooks: Iterable[Callable[..., object]], *args: object) -> None:
    for hook in hooks:
        hook(*args)


def _filtered(filters: Iterable[Callable[[T], T]], value: T) -> T:
    for change in filters:
        value = change(value)
    return value


class EpochLoop(_TrainingEpochLoop):
    """The loop over the batches of one epoch."""

    hooks: Hooks
    # Set for a resume in mid-epoch, where the next run must not set the epoch's counters back to zero.
    continues_epoch = False
    _validates = False

    def reset(self) -> None:
        if self.continues_epoch:
            self.continues_epoch = False
        else:
            super().reset()

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing. Before each batch Lightning would broadcast a flag on the device, and wait to read it.

        The flag can never be set here, because Ray Train runs the loop off the main thread, which gets no signals.
        """

    def _on_before_fetch(self) -> None:
        super()._on_before_fetch()
        _call_each(self.hooks.before_fetch)

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        _call_each(self.hooks.after_fetch)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        # Lightning validates once more before it stops, so this is where it first reads `should_stop` after a batch.
        _call_each(self.hooks.before_stop_check, "after a batch")
        self._validates = super()._should_check_val_fx(data_fetcher)
        if self.trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
            self._validates = _filtered(self.hooks.timed_validation_filters, self._validates)
        return self._validates

    def _get_monitor_value(self, key: str) -> Any:
        return _filtered(self.hooks.monitored_value_filters, super()._get_monitor_value(key))

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if self._validates:
            _call_each(self.hooks.before_stop_check, "after a validation")
        _call_each(self.hooks.after_batch)


# Lightning names a row of the profiler's report after this class, and users know that row by the stock name.
EpochLoop.__name__ = _TrainingEpochLoop.__name__


class FitLoop(_FitLoop):
    """The loop over the epochs."""

    hooks: Hooks
    epoch_loop: EpochLoop
    # Whether the next run calls the hooks for the start and the end of training even if no step is left to do.
    ends_even_if_done = False

    def run(self) -> None:
        _call_each(self.hooks.before_stop_check, "before training")
        must_end, self.ends_even_if_done = self.ends_even_if_done, False
        if must_end:
            self.setup_data()
        if must_end and self.skip:
            self.reset()
            self.on_run_start()
            self.on_run_end()
        else:
            super().run()

    def on_run_start(self) -> None:
        super().on_run_start()
        _call_each(self.hooks.before_stop_check, "at the start of training")

    def on_advance_start(self) -> None:
        super().on_advance_start()
        _call_each(self.hooks.before_stop_check, "at the start of an epoch")

    def on_advance_end(self) -> None:
        super().on_advance_end()
        _call_each(self.hooks.before_stop_check, "after an epoch")
        _call_each(self.hooks.after_epoch)

    def on_run_end(self) -> None:
        _call_each(self.hooks.before_train_end)
        super().on_run_end()

    def _load_combined_loader_states(self) -> None:
        if self.hooks.seed_epoch is None:
            super()._load_combined_loader_states()
            return
        for loader in training_loaders(self.trainer):
            batcher = loader if getattr(loader, "batch_sampler", None) is None else loader.batch_sampler
            if isinstance(sampler := getattr(batcher, "sampler", None), DistributedSamplerWrapper):
                _seed_by_epoch(sampler, self.hooks.seed_epoch)
            # A stateful loader skips to its saved position as soon as it is iterated, and Lightning iterates it
            # before it sets the epoch.
            data._set_sampler_epoch(loader, self.trainer.current_epoch)
        # Lightning restores a loader's state only in mid-epoch, but its RNG state matters at an epoch's end too.
        restarting, self._restarting = self._restarting, True
        super()._load_combined_loader_states()
        self._restarting = restarting


def _seed_by_epoch(wrapper: Any, seed_epoch: Callable[[int], int]) -> None:
    """To split a custom sampler, Lightning lets every rank draw the whole order. They agree only if seeded alike."""
    draw, inner = wrapper.dataset.reset, wrapper.dataset._sampler

    def seeded() -> None:
        with isolate_rng(include_cuda=False):
            seed = seed_epoch(wrapper.epoch)
            if isinstance(getattr(inner, "generator", None), torch.Generator):
                inner.generator.manual_seed(seed)
            draw()

    wrapper.dataset.reset = seeded


def as_subclass(loop: Any, subclass: type[T]) -> T:
    """The same object, with its state. If the user gave it a class of their own, that class's methods still run."""
    if not isinstance(loop, subclass):
        current = type(loop)
        loop.__class__ = subclass if issubclass(subclass, current) else type(current.__name__, (subclass, current), {})
    return loop  # type: ignore[no-any-return]


def install(trainer: Trainer) -> FitLoop:
    """Give the Trainer our loops, unless it has them already. It keeps them for all its later calls."""
    loop = as_subclass(trainer.fit_loop, FitLoop)
    if not hasattr(loop, "hooks"):
        loop.hooks = Hooks()
    as_subclass(loop.epoch_loop, EpochLoop).hooks = loop.hooks
    return loop


def add_hook(hooks: list[T], hook: T, undo: ExitStack | None) -> None:
    """Add to one of the lists of `Hooks`, until `undo` is closed."""
    hooks.append(hook)
    if undo is not None:
        undo.callback(hooks.remove, hook)


def around_each_fetch(trainer: Trainer, before: Action, after: Action, undo: ExitStack | None = None) -> None:
    """Call `before` and `after` around the wait for a training batch, where the profiler starts and stops too."""
    hooks = install(trainer).hooks
    add_hook(hooks.before_fetch, before, undo)
    add_hook(hooks.after_fetch, after, undo)


def after_each_batch(trainer: Trainer, action: Action) -> None:
    """Later than any callback: validation has run, schedulers have stepped and the counters are complete."""
    install(trainer).hooks.after_batch.append(action)


def after_each_epoch(trainer: Trainer, action: Action) -> None:
    """Later than any callback: plateau schedulers and early stopping have seen the epoch's metrics."""
    install(trainer).hooks.after_epoch.append(action)


def before_train_end(trainer: Trainer, action: Action) -> None:
    """Earlier than any callback's `on_train_end`."""
    install(trainer).hooks.before_train_end.append(action)


def end_even_if_done(trainer: Trainer) -> None:
    """A run that resumes at its last step would skip `on_train_end`, where SWA puts its average into the model."""
    install(trainer).ends_even_if_done = True


def make_loaders_repeatable(trainer: Trainer, seed_with: Callable[[int], int]) -> None:
    """Make the training loaders' order depend on the epoch alone, and restore their states wherever a run resumes.

    `seed_with(epoch)` seeds the global generators alike on all ranks, and returns the seed.
    """
    install(trainer).hooks.seed_epoch = seed_with


def continue_undisturbed(trainer: Trainer, *, mid_epoch: bool) -> None:
    """Switch off Lightning's guesses about where a checkpoint was taken. Ours are taken between batches or epochs.

    The guesses would skip a plateau scheduler's step, reuse an iterator made before `set_epoch`, or run an empty epoch.
    """
    fit = install(trainer)
    for loop in (fit.epoch_loop, fit.epoch_loop.val_loop):
        loop.restarting = False
        loop.reset_restart_stage()
    fit._restarting = False
    if mid_epoch:
        fit.epoch_loop.continues_epoch = True
    else:
        fit._resuming_from_checkpoint = False
        fit.reset_restart_stage()


def evaluate_without_inference_mode(trainer: Trainer) -> None:
    """Weights that FSDP first gathers in inference mode cannot be trained. Lightning avoids that only for its FSDP."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def batches_taken(trainer: Trainer) -> int:
    """How many batches of the current epoch have been fetched for a step."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def position(trainer: Trainer) -> tuple[int, int]:
    """The epoch, and how many of its batches have been taken."""
    return trainer.current_epoch, batches_taken(trainer)


def stops_early(trainer: Trainer) -> bool:
    """`should_stop` alone does not end a run that has yet to reach `min_epochs`."""
    return bool(trainer.should_stop and trainer.fit_loop._can_stop_early)


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    return list(combined.flattened)
