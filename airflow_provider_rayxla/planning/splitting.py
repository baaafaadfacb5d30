"""The arguments that divide rows into splits."""

import math
from contextlib import suppress
from typing import Any

from airflow_provider_rayxla.planning.arguments import (
    Arguments,
    as_choice,
    as_dict,
    as_names,
    as_number,
    as_text,
    unset,
)
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.dataset import Splitting
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.periods import DROP, TimeSplit, as_instant


def read_splitting(given: Arguments) -> Splitting:
    splits, hash_by = given.read("splits", as_dict), sorted(set(given.read("split_hash_by", as_names)))
    column = given.optional("split_time_by", as_text)
    for name in ("split_hash_by", "split_time_by"):
        if given.read(name, as_names) and not splits:
            raise ConfigurationError(f"{name} is given, but no splits.")
    if column and hash_by:
        raise ConfigurationError("split_time_by and split_hash_by are both given. Split by one of them.")
    if given.has("split_null_times") and not column:
        raise ConfigurationError("split_null_times is given, but no split_time_by.")
    splitting = Splitting(by_time=_by_time(given, column, splits)) if column else Splitting(_shares(splits), hash_by)
    if given.has("fit") and splits and not ("train" in splits if column else (splitting.splits or {}).get("train")):
        raise ConfigurationError(f"fit needs a split named 'train', but splits is {splits}.")
    return splitting


def _shares(given: Json) -> dict[str, float] | None:
    splits = {name: as_number(f"splits[{name!r}]", share, minimum=0) for name, share in given.items()}
    if splits and not math.isclose(sum(splits.values()), 1, abs_tol=1e-6):
        raise ConfigurationError(f"splits add up to {sum(splits.values()):g}, not 1, so rows would be lost: {splits}")
    return splits or None


def _start(name: str, value: Any) -> int | None:
    with suppress(ValueError):
        return None if unset(value) else as_instant(str(value))
    raise ConfigurationError(
        f"splits[{name!r}] is {value!r}. With split_time_by it must be its start: an ISO date or time, or None."
    )


def _by_time(given: Arguments, column: str, splits: Json) -> TimeSplit:
    starts = {name: _start(name, value) for name, value in splits.items()}
    if len(set(starts.values())) < len(starts):
        raise ConfigurationError(f"Two of the splits have the same start, so one would be empty: {splits}")
    return TimeSplit(column, starts, given.optional("split_null_times", as_choice, (DROP, *starts)))
