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
from airflow_provider_rayxla.protocol.periods import as_text as instant_as_text


def read_splitting(given: Arguments, run_time: str | None) -> Splitting:
    """`run_time` is the time that the DAG run is for."""
    splits, hash_by = given.read("splits", as_dict), sorted(set(given.read("split_hash_by", as_names)))
    column = given.optional("split_time_by", as_text)
    for name in ("split_hash_by", "split_time_by"):
        if given.read(name, as_names) and not splits:
            raise ConfigurationError(f"{name} is given, but no splits.")
    if column and hash_by:
        raise ConfigurationError("split_time_by and split_hash_by are both given. Split by one of them.")
    for name in ("split_null_times", "split_end"):
        if given.has(name) and not column:
            raise ConfigurationError(f"{name} is given, but no split_time_by.")
    if column:
        splitting = Splitting(by_time=_by_time(given, column, splits, run_time))
    else:
        splitting = Splitting(_shares(splits), hash_by)
    if given.has("fit") and splits and not ("train" in splits if column else (splitting.splits or {}).get("train")):
        raise ConfigurationError(f"fit needs a split named 'train', but splits is {splits}.")
    return splitting


def _shares(given: Json) -> dict[str, float] | None:
    splits = {name: as_number(f"splits[{name!r}]", share, minimum=0) for name, share in given.items()}
    if splits and not math.isclose(sum(splits.values()), 1, abs_tol=1e-6):
        raise ConfigurationError(f"splits add up to {sum(splits.values()):g}, not 1, so rows would be lost: {splits}")
    return splits or None


def _instant(name: str, value: Any) -> int | None:
    with suppress(ValueError):
        return None if unset(value) else as_instant(str(value))
    raise ConfigurationError(f"{name} is {value!r}. With split_time_by it must be an ISO date or time, or None.")


def _by_time(given: Arguments, column: str, splits: Json, run_time: str | None) -> TimeSplit:
    starts = {name: _instant(f"splits[{name!r}]", value) for name, value in splits.items()}
    if len(set(starts.values())) < len(starts):
        raise ConfigurationError(f"Two of the splits have the same start, so one would be empty: {splits}")
    end = _instant("split_end", given["split_end"] if given.has("split_end") else run_time)
    for name, start in starts.items():
        if start is not None and end is not None and start >= end:
            origin = "split_end" if given.has("split_end") else "the time that this DAG run is for"
            raise ConfigurationError(
                f"The split {name!r} would be empty: it starts at {instant_as_text(start)}, and the splits end at "
                f"{instant_as_text(end)}, which is {origin}. Let it start earlier, or pass a later split_end."
            )
    return TimeSplit(column, starts, given.optional("split_null_times", as_choice, (DROP, *starts)), end)
