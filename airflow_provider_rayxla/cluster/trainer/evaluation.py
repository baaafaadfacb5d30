"""Validation and testing on several ranks, with the metrics of one process.

Every rank acts as the only process, and gets whole batches. Where the steps do nothing but log, the ranks divide the
batches, and afterwards each logs what all of them logged. Otherwise every rank evaluates every batch.
"""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric
from torchmetrics.wrappers import Running

from airflow_provider_rayxla.cluster.trainer import evaluation_batches
from airflow_provider_rayxla.distributed import control, metrics, process, solo
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.upstream import torchmetrics
from airflow_provider_rayxla.upstream.lightning import evaluation_loop
from airflow_provider_rayxla.upstream.lightning.evaluation_loop import Logged, Step, WholeLoader

_HOOKS = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
_STOCK_ATTRIBUTES = vars(LightningModule()).keys() - {"_buffers"} | {metrics.IS_WHOLE}
# How deep and how wide `_summary` looks.
_DEPTH, _ITEMS, _ELEMENTS = 4, 200, 100_000


def _stage(trainer: Trainer) -> str:
    return "test" if trainer.testing else "validation"


def _keeps_no_results(module: str) -> bool:
    """This holds for Lightning's hooks and objects and for ours. A user's archived code is named below our package."""
    return module.startswith(("lightning.", "airflow_provider_rayxla.")) and ".archived_code." not in module


def own_hook(trainer: Trainer) -> str | None:
    """The name of a hook of the user's that could read the results of all steps."""
    names = [f"on_{_stage(trainer)}_{hook}" for hook in _HOOKS]
    if trainer.state.fn == "fit":
        names.append("on_train_epoch_end")
    for owner in (trainer.lightning_module, *trainer.callbacks):  # type: ignore[attr-defined]
        for name in names:
            if not _keeps_no_results(getattr(getattr(owner, name), "__module__", None) or ""):
                return f"{type(owner).__name__}.{name}"
    return None


def _summary(value: Any, depth: int = _DEPTH) -> Any:
    """Something small that changes when a step appends to `value`, or adds to it."""
    if isinstance(value, torch.Tensor | np.ndarray):
        is_small = not isinstance(value, torch.nn.Parameter) and np.prod(value.shape) <= _ELEMENTS
        return evaluation_batches.checksum(value) if is_small else None
    if isinstance(value, int | float | np.number):
        return repr(value)
    if isinstance(value, Metric):
        value = {name: one for name, one in torchmetrics.settings(value).items() if name != metrics.IS_WHOLE}
    elif callable(value) or _keeps_no_results(type(value).__module__):
        return None
    elif not isinstance(value, dict | list | tuple | set | deque):
        # Other mappings are not iterated, since reading a value of Hydra's config may raise an error.
        value = getattr(value, "__dict__", {})
    if not depth or len(value) > _ITEMS:
        return len(value)
    return [_summary(one, depth - 1) for one in (value.values() if isinstance(value, dict) else value)]


def _kept_by(model: LightningModule) -> dict[tuple[str, str], Any]:
    """A summary of the attributes of the user's own modules."""
    kept: dict[tuple[str, str], Any] = {}
    for path, module in model.named_modules():
        # FSDP gives a module a class of its own, with the user's among the bases.
        packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
        if isinstance(module, Running) or packages - {"torch", "torchmetrics", "abc", "builtins", "typing"}:
            attributes = torchmetrics.settings(module) if isinstance(module, Metric) else vars(module)
            own = (name for name in attributes.keys() - _STOCK_ATTRIBUTES if not callable(attributes[name]))
            kept |= {(path, name): _summary(attributes[name]) for name in own}
    return kept


class _Pass:
    """One validation or test in which the ranks try to divide the batches."""

    def __init__(self, trainer: Trainer, passes: "AsOneProcess") -> None:
        self.trainer, self.passes = trainer, passes
        # Decided by the first batch.
        self.divides: bool | None = None

    def evaluate(self, loader: Any, limit: int | float, step: Step) -> None:
        batches = evaluation_batches.divided(loader, limit)
        if not (first := batches.first()):
            return
        # A step may change its batch.
        padding = copy.deepcopy(first[0])
        with evaluation_loop.recording(self.trainer) as logged, metrics.watching() as changes:
            self._first_step(step, first[0], changes)
            if not self.divides:
                for index, batch in batches.others():
                    step(batch, index)
                return
            by_batch = dict(self._own_steps(step, batches.own(), padding, logged))
        on_host = {index: [_on_host(call) for call in calls] for index, calls in by_batch.items()}
        ranks = control.gather("sharing the logged values", (on_host, changes.can_be_merged))
        if not all(can_be_merged for _, can_be_merged in ranks):
            raise ConfigurationError(
                f"After its first batch, {_stage(self.trainer)}_step computes a torchmetrics object, or updates one "
                "that cannot be merged over the workers. Compute it in "
                f"on_{_stage(self.trainer)}_epoch_end: a model with that hook gets all batches on every worker."
            )
        merged = {index: calls for own, _ in ranks for index, calls in own.items()}
        evaluation_loop.log_instead(self.trainer, [call for index in sorted(merged) for call in merged[index]])

    def _first_step(self, step: Step, batch: Any, changes: metrics.Changes) -> None:
        """All ranks evaluate the first batch, which shows whether a step keeps anything for the next."""
        model = self.trainer.lightning_module
        before = (_kept_by(model), solo.rank_tests()) if self.divides is None else None
        step(batch, 0)
        if self.divides is None:
            only_logs = changes.can_be_merged and (_kept_by(model), solo.rank_tests()) == before
            self.divides = all(control.gather("deciding whether to divide the batches", only_logs))
            if not self.divides:
                self.passes.explain(f"{_stage(self.trainer)}_step keeps values between batches, or tests its rank")
        if self.divides:
            changes.note_as_shares()
            if process.current().rank:
                changes.take_back()

    def _own_steps(
        self, step: Step, own: Iterator[tuple[int, Any] | None], padding: Any, logged: list[Logged]
    ) -> Iterator[tuple[int, list[Logged]]]:
        """Evaluate this rank's batches, and give each one's index with what it logged."""
        if not process.current().rank:
            yield 0, logged.copy()
        with solo.with_own_batches():
            for found in own:
                logged.clear()
                if found:
                    step(found[1], found[0])
                    yield found[0], logged.copy()
                else:
                    # The ranks must take equally many steps, since FSDP gathers the weights from all of them.
                    with metrics.watching() as of_padding:
                        step(padding, 0)
                    of_padding.take_back()


def _on_host(call: Logged) -> Logged:
    # `batch_size` may be a tensor too.
    value, options = apply_to_collection((call.value, call.options), torch.Tensor, torch.Tensor.cpu)
    return replace(call, value=value, options=options)


class AsOneProcess:
    """Runs the validations and tests of one Trainer."""

    def __init__(self) -> None:
        self._explained: set[str] = set()

    @contextmanager
    def around_loaders(self) -> Iterator[None]:
        with solo.alone(), solo.loading():
            yield

    def around_pass(self) -> AbstractContextManager[None]:
        return solo.alone()

    def stand_ins(self, trainer: Trainer, loaders: list[Any], limits: list[int | float], *, plain: bool) -> list[Any]:
        # The hosts of one mesh divide each batch among their devices.
        if not process.current().spans_hosts:
            hook = own_hook(trainer)
            if plain and not hook:
                evaluate = _Pass(trainer, self).evaluate
                return [[WholeLoader(partial(evaluate, *each))] for each in zip(loaders, limits, strict=True)]
            self.explain(f"{hook} may read the results of all steps" if hook else "a step takes several batches")
        return [evaluation_batches.all_batches(loader) for loader in loaders]

    def explain(self, reason: str) -> None:
        if reason not in self._explained and not process.current().rank:
            print(f"Every worker evaluates all batches, because {reason}.", flush=True)
        self._explained.add(reason)


def install(trainer: Trainer) -> None:
    if process.current().world_size > 1:
        evaluation_loop.install(trainer, AsOneProcess())
