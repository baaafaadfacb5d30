"""Checking that a script, when it is run again to load its model, still has the training data that it had.

A script may fit encoders and scalers as it reads its data. With other data, the old weights would get other inputs. So
training records a fingerprint of the rows that its loader draws from, as the script has prepared them.
"""

import copy
import io
import multiprocessing
import os
import random
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ChangedModelError
from airflow_provider_rayxla.upstream.patching import around, replaced
from airflow_provider_rayxla.usercode import replay
from airflow_provider_rayxla.usercode.scripts import Fit
from airflow_provider_rayxla.usercode.seeding import seeded

T = TypeVar("T")

KEY = "rayxla_script_data"
# A dataset's items are read until there are `_MOST_ITEMS`, or until the time is up.
_FEWEST_ITEMS, _MOST_ITEMS, _SECONDS = 8, 1024, 0.2
# Each part of an item, such as its features and its label, is summed up in a number of its own.
_PARTS = 8
_ROUNDING = 1e-4
_PATIENCE_SECONDS = 60


def _loaders(given: Any) -> list[Any]:
    """Each of the training loaders. A list of batches is one loader."""
    given = getattr(given, "iterables", given)
    several = list(given.values()) if isinstance(given, Mapping) else given
    is_several = isinstance(several, list | tuple) and all(hasattr(one, "dataset") for one in several)
    return list(several) if is_several else [given]


def _dataset(loader: Any) -> Any:
    return getattr(loader, "dataset", loader)


def _collated(loader: Any, item: Any) -> Any:
    """The loader's own `collate_fn` may be where a vocabulary is applied."""
    if getattr(loader, "batch_sampler", None) is not None and loader.collate_fn is not default_collate:
        with suppress(Exception):
            return loader.collate_fn([item])
    return item


def _is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def _items(dataset: Any) -> Iterator[Any]:
    """The same items in the same order each time, from all over the dataset."""
    # Reading would move the position in an open file, which a forked process shares, or use up a stream.
    if any(isinstance(one, io.IOBase | Iterator) for one in (dataset, *getattr(dataset, "__dict__", {}).values())):
        return iter(())
    if not _is_indexed(dataset):
        return islice(dataset, _MOST_ITEMS)
    indexes = np.linspace(0, len(dataset) - 1, min(len(dataset), _MOST_ITEMS)).astype(int).tolist()
    return (dataset[index] for index in sorted(indexes, key=lambda index: zlib.crc32(str(index).encode())))


def _number(array: Any) -> float:
    """A weighted sum that changes with any value or with their order, but hardly with their rounding."""
    if array.dtype.kind not in "biuf":
        # The folders of the code and of the data differ from one job to the next.
        texts = (os.path.basename(text) if text.startswith("/") else text for text in replay.as_text(array))  # noqa: PTH119
        return zlib.crc32(ascii(list(texts)).encode()) / 1000
    values = np.arcsinh(np.nan_to_num(array.reshape(-1).astype(np.float64), nan=-0.5))
    return float(values @ np.cos(np.arange(values.size)) / max(values.size, 1) ** 0.5)


def _summaries(loader: Any, seed: int, count: int | None = None) -> Any:
    """A row of numbers for each of `count` items, or for as many as there is time for."""
    rows, deadline = [], time.monotonic() + _SECONDS
    with seeded(seed):
        for item in islice(_items(_dataset(loader)), count):
            rows.append(row := [0.0] * _PARTS)
            for index, (_, array) in enumerate(replay.leaves(_collated(loader, item))):
                row[index % _PARTS] += _number(array)
            if count is None and len(rows) >= _FEWEST_ITEMS and time.monotonic() > deadline:
                break
    return np.array(rows).reshape(-1, _PARTS)


def _fingerprint(loader: Any) -> Json:
    dataset, first = _dataset(loader), _summaries(loader, 0)
    # The parts that random augmentation changes say nothing.
    stable = (first == _summaries(loader, 1, len(first))).all(0)
    length = len(dataset) if _is_indexed(dataset) else None
    return {"length": length, "parts": np.flatnonzero(stable).tolist(), "items": first[:, stable].tolist()}


def _in_a_child(action: Callable[[], T], seconds: float | None) -> T | None:
    """The result of `action` in a forked process, or None if it fails. What it changes in memory is lost with it."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def work() -> None:
        torch.set_num_threads(1)
        with suppress(Exception), replaced(torch.distributed, "is_initialized", lambda: False):
            theirs.send(action())

    child = context.Process(target=work)
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(seconds) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()
        ours.close()


def _rng_state() -> list[Any]:
    name, keys, *rest = np.random.get_state()
    return [random.getstate(), (name, np.asarray(keys).tolist(), *rest), torch.get_rng_state()]


def _set_rng_state(state: list[Any] | None) -> None:
    if state:
        random.setstate(state[0])
        np.random.set_state(state[1])
        torch.set_rng_state(state[2])


def record(call: Fit, keep: Callable[[Json | None], None]) -> None:
    """Give `keep` the checkpoints' entry `KEY` once Lightning has the training loader, or None if it cannot be read."""
    # A random split depends on the RNG state, which a strategy may have reset by the time that a hook is called.
    states: Json = {}

    def take(loaders: Any) -> None:
        # Reading an item may advance a dataset's own generator, or open its files.
        datasets = _in_a_child(lambda: list(map(_fingerprint, _loaders(loaders))), _PATIENCE_SECONDS)
        keep(None if datasets is None else {"datasets": datasets, "rng": states})

    def watch_first_call(owner: Any, hook: str) -> None:
        def called(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            undo.close()
            states[hook] = _rng_state()
            result = original(*args, **kwargs)
            if hook == "train_dataloader":
                take(result)
            return result

        undo = ExitStack()
        around(undo, owner, hook, called)

    if call.train_dataloaders is not None:
        take(call.train_dataloaders)
        return
    for hook in ("setup", "train_dataloader"):
        watch_first_call(call.datamodule or call.model, hook)


def is_same(one: Json, other: Json) -> bool:
    """Whether two ranks have the same rows. They may have had time for more or fewer of them."""
    return all(
        (a["length"], a["parts"]) == (b["length"], b["parts"])
        and all(np.allclose(x, y, rtol=0, atol=_ROUNDING) for x, y in zip(a["items"], b["items"], strict=False))
        for a, b in zip(one["datasets"], other["datasets"], strict=True)
    )


def _training_loaders(call: Fit, states: Json, *, on_a_copy: bool, downloads: bool) -> Any:
    if call.train_dataloaders is not None:
        return call.train_dataloaders
    owner = call.datamodule or call.model
    owner = copy.deepcopy(owner, {id(call.trainer): call.trainer}) if on_a_copy else owner
    owner.trainer = call.trainer
    with seeded(0):
        if downloads:
            owner.prepare_data()
        _set_rng_state(states.get("setup"))
        owner.setup("fit")
        _set_rng_state(states.get("train_dataloader"))
        return owner.train_dataloader()


def _change(loader: Any, then: Json) -> str | None:
    dataset = _dataset(loader)
    if then["length"] is not None and len(dataset) != then["length"]:
        return f"it had {then['length']:,} training rows, and now has {len(dataset):,}"
    now, count = _summaries(loader, 0, len(then["items"]))[:, then["parts"]], len(then["items"])
    if len(now) < count:
        return f"it had at least {count:,} training rows, and now has {len(now):,}"
    differing = (abs(now - np.array(then["items"]).reshape(now.shape)) > _ROUNDING).any(1).sum()
    return f"{differing:,} of {count:,} training rows that were compared differ" if differing else None


def check(entry: Json, call: Fit, script: str, *, in_job: bool = False, downloads: bool = False) -> None:
    """Raise `ChangedModelError` if the script has other training rows. With `downloads`, `prepare_data` is called."""

    def find_change() -> str | None:
        # Data that cannot be read, as in a service, cannot have been used to fit anything either.
        with suppress(Exception):
            loaders = _loaders(_training_loaders(call, entry["rng"], on_a_copy=not in_job, downloads=downloads))
            return next(filter(None, map(_change, loaders, entry["datasets"])), None)
        return None

    # A second `setup` might scale the data twice. A service is not forked, since its other threads may hold locks.
    if change := _in_a_child(find_change, None) if in_job else find_change():
        raise ChangedModelError(
            f"{script} is run again to load its model, but its data or their preparation have changed since training: "
            f"{change}. What it fits on them, such as an encoder, would not suit the weights. Give it the data of its "
            "training again. For the models to come, pass the data as dataset or object_args, which are kept, or "
            "give a predictor class. To use this one as it is now, pass allow_changed_model=True."
        )
