"""Testing a model again on each subset of the rows, once the test on all of them has ended.

Each subset gets a whole test, with the model's hooks. So this measures whatever the model logs, and however it does.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import has_iterable_dataset
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import BatchSampler, DataLoader

from airflow_provider_rayxla.checkpoints.checkpoint import plain_metrics
from airflow_provider_rayxla.cluster.evaluate import subsets
from airflow_provider_rayxla.cluster.evaluate.model_state import ModelState
from airflow_provider_rayxla.cluster.evaluate.subsets import Rows, Subset
from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.trainer import evaluation_batches
from airflow_provider_rayxla.cluster.trainer.evaluation import own_hook
from airflow_provider_rayxla.distributed import control, process, solo
from airflow_provider_rayxla.distributed.seeds import seed_host
from airflow_provider_rayxla.protocol.checkpoint import Metrics
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError
from airflow_provider_rayxla.protocol.evaluate import ScoredModel
from airflow_provider_rayxla.protocol.evidence import Evidence, Measurement
from airflow_provider_rayxla.upstream.lightning import evaluation_loop, trainers
from airflow_provider_rayxla.upstream.patching import replaced
from airflow_provider_rayxla.usercode import building

# Gives the batches for lists of rows. Each list comes with a number that seeds `collate`.
Fetch = Callable[[Sequence[tuple[int, Rows]]], Iterator[Any]]
# XLA compiles each size of batch anew.
_MOST_ODD_SIZES = 8


def _of_loader(loader: Any) -> tuple[int, int, Fetch] | None:
    """The number of rows, the batch size and the way to fetch them, for a loader whose rows can be chosen."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if not is_plain or has_iterable_dataset(loader) or type(loader.batch_sampler) is not BatchSampler:
        return None
    seed_host(0)
    items = sorted(item for batch in loader.batch_sampler for item in batch)

    def fetch(batches: Sequence[tuple[int, Rows]]) -> Iterator[Any]:
        # A DataLoader refuses a new sampler, and its subclass may have any constructor.
        own, chosen = copy.copy(loader), [[items[row] for row in rows.tolist()] for _, rows in batches]
        vars(own).update(batch_sampler=chosen, persistent_workers=False)
        yield from evaluation_batches.fetched(own, [seed for seed, _ in batches])

    return len(items), loader.batch_sampler.batch_size, fetch


def _in_batches(rows: Rows, size: int, *, few_sizes: bool) -> list[Rows]:
    """With `few_sizes`, what is left after the full batches is cut into powers of two."""
    full, rest = divmod(len(rows), size)
    last = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1] if few_sizes else [rest]
    return [batch for batch in np.split(rows, list(accumulate([size] * full + last))) if len(batch)]


def _is_repeated(results: list[Metrics], again: Metrics) -> bool:
    """Whether the first subset gave the same metrics again.

    A mean that runs on from test to test hardly moves, but neither do the subsets then differ. So they set the scale.
    """
    for name, value in results[0].items():
        spread = np.std([other.get(name) or 0 for other in results[:16]])
        if (value is None) != (again.get(name) is None):
            return False
        if not math.isclose(value or 0, again.get(name) or 0, rel_tol=1e-6, abs_tol=spread / 100):
            return False
    return True


class Resampling(Callback):
    """After the test, `evidence` has all that was measured. With a `feed`, `chosen` has the subsets of its rows."""

    evidence: Evidence

    def __init__(self, link: Link, spec: ScoredModel, feed: EvaluationFeed | None, chosen: list[Subset]) -> None:
        self.link, self.spec, self.feed, self.chosen = link, spec, feed, chosen
        self._state: ModelState | None = None
        self._rows_in_batch: int | None = None
        self._failure: RayXLAError | None = None
        self._rank_tests, self._step_tests_rank = 0, False

    def _remember_state(self, trainer: Trainer, module: LightningModule) -> None:
        self._state = self._state or ModelState(module, self._users_callbacks(trainer))

    def _weigh(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._rows_in_batch:
            evaluation_loop.set_batch_rows(trainer, self._rows_in_batch)
        self.link.tick()
        self._rank_tests = solo.rank_tests()

    def _note_rank_tests(self, *args: Any, **kwargs: Any) -> None:
        self._step_tests_rank |= solo.rank_tests() > self._rank_tests

    on_validation_start = on_test_start = _remember_state  # type: ignore[assignment]
    on_validation_batch_start = on_test_batch_start = _weigh
    on_validation_batch_end = on_test_batch_end = _note_rank_tests

    def _users_callbacks(self, trainer: Trainer) -> list[Callback]:
        every = trainers.callbacks_of(trainer, Callback)
        return [one for one in every if not type(one).__module__.startswith(f"{__name__.partition('.')[0]}.cluster.")]

    def after_test(self, trainer: Trainer, rows: int) -> None:
        """All ranks call this, while the model is still on its device."""
        metrics = plain_metrics(trainer.callback_metrics)
        bare = Evidence(Measurement(rows, metrics), no_intervals="the evaluation had intervals=False")
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        fetch: Fetch
        if self.feed:
            size, fetch = self.feed.global_batch_size, self.feed.of_rows
        elif self.spec.intervals and (found := _of_loader(loader)):
            self.chosen, size, fetch = subsets.choose(found[0]), found[1], found[2]
        else:
            reason = "the model's loader is not one DataLoader over a dataset with indexes"
            self.evidence = replace(bare, no_intervals=reason) if self.spec.intervals else bare
            return
        with replaced(trainer, "callbacks", [self, *self._users_callbacks(trainer)]):
            measured = self._measure(trainer, size, fetch)
        if measured is None:
            reason = "the same rows give other metrics in a second test, as when a model keeps state in a global"
            if self.spec.is_baseline and not self.spec.other_code_uri:
                raise ConfigurationError(f"Evaluate it in a task of its own, since {reason}.")
            if self.spec.slice_by:
                raise ConfigurationError(f"slice_by cannot be used, since {reason}.")
            self.evidence = replace(bare, no_intervals=reason)
        else:
            self.evidence = subsets.evidence(self.spec, self.chosen, metrics, measured)

    def _measure(self, trainer: Trainer, size: int, fetch: Fetch) -> list[Metrics] | None:
        """The metrics for each entry of `to_measure`, or None if the same rows do not give the same metrics twice."""
        place, wanted = process.current(), subsets.to_measure(self.chosen)
        if not wanted:
            return []
        slices = {id(subset.rows) for subset in self.chosen}
        many = (
            place.device.xla and len({len(rows) % size for rows in wanted if id(rows) not in slices}) > _MOST_ODD_SIZES
        )
        tests = [_in_batches(rows, size, few_sizes=many and id(rows) not in slices) for rows in wanted]
        has_hook = own_hook(trainer) is not None
        tests_rank = any(control.gather("deciding whether to divide the subsets", self._step_tests_rank))
        # A hook or a step may log on rank 0 only, and the hosts of one mesh run one program.
        divides = not (has_hook or tests_rank or place.spans_hosts)
        own = list(range(len(tests)))[place.rank :: place.world_size] if divides else list(range(len(tests)))
        # A hook may write its results somewhere. Ending with all rows leaves those as they should be.
        tests.append(_in_batches(self.chosen[0].rows, size, few_sizes=False))
        with ExitStack() as stack:
            if divides:
                stack.enter_context(solo.with_own_batches())
            results = list(self._run(trainer, tests, own, fetch))
            # A run of its own starts a loader's processes anew, and so with the same random numbers.
            again = list(self._run(trainer, tests, [*own[:1], *([len(wanted)] if has_hook else [])], fetch))
        is_repeatable = not own or _is_repeated(results, again[0])
        ranks = control.gather("sharing the subsets' metrics", (is_repeatable, dict(zip(own, results, strict=True))))
        if self._failure and not place.rank:
            self.link.say(f"The metrics could not be measured on some parts of the rows: {self._failure.message}")
        merged = {index: metrics for _, of_rank in reversed(ranks) for index, metrics in of_rank.items()}
        return [merged[index] for index in range(len(wanted))] if all(same for same, _ in ranks) else None

    def _run(self, trainer: Trainer, tests: Sequence[list[Rows]], order: list[int], fetch: Fetch) -> Iterator[Metrics]:
        firsts = [0, *accumulate(map(len, tests))]
        batches = fetch([pair for index in order for pair in enumerate(tests[index], firsts[index])])
        for done, index in enumerate(order):
            if done % 20 == 1:
                self.link.update(phase="measuring the noise", done=done, total=len(order), unit="subsets")
            assert self._state is not None
            torch.manual_seed(index)
            seed_host(index)
            self._state.restore()
            own, steps_ended = self._weighed(tests[index], batches), False
            try:
                evaluation_loop.run_again(trainer, own)
                steps_ended = True
                evaluation_loop.end_again(trainer)
            except (RayXLAError, MemoryError):
                raise
            except Exception as error:
                # A metric may be undefined on a few rows, as scikit-learn's AUROC is on those of one class.
                self._failure = self._failure or building.as_typed(error)
                for _ in own:
                    pass
            yield plain_metrics(trainer.callback_metrics) if steps_ended else {}

    def _weighed(self, test: list[Rows], batches: Iterator[Any]) -> Iterator[Any]:
        for rows, batch in zip(test, islice(batches, len(test)), strict=True):
            self._rows_in_batch = len(rows) if self.feed else None
            yield batch
