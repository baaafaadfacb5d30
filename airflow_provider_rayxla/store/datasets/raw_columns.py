"""One list of raw columns for a whole dataset, from each file's own. Pure functions, which need no Arrow."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from airflow_provider_rayxla.protocol.contract import MOST_CATEGORIES, RawColumn, as_seen
from airflow_provider_rayxla.protocol.dataset import Preparation, Splitting
from airflow_provider_rayxla.protocol.errors import DataError

Widen = Callable[[RawColumn, RawColumn], RawColumn]


def _both(one: RawColumn, other: RawColumn, widen: Widen) -> RawColumn:
    typed = [column for column in (one, other) if column.type != "null"] or [one]
    wider = typed[0] if typed[0].type == typed[-1].type else widen(one, other)
    lists = [column.categories for column in typed if column.categories is not None]
    words = list(dict.fromkeys(word for some in lists for word in some))
    categories = words if len(lists) == len(typed) and len(words) <= MOST_CATEGORIES else None
    wider = replace(wider, mixed=wider.mixed or one.mixed or other.mixed)
    return replace(wider, nulls=one.nulls or other.nulls, exact=one.exact or other.exact, categories=categories)


def combine(own: Iterable[list[RawColumn]], widen: Widen) -> list[RawColumn]:
    """The columns as if all files were one."""
    merged: dict[str, RawColumn] = {}
    for column in (column for columns in own for column in columns):
        known = merged.setdefault(column.name, column)
        merged[column.name] = known if known == column else _both(known, column, widen)
    return list(merged.values())


def merge(own: Iterable[list[RawColumn]], fitted_on: Sequence[RawColumn], widen: Widen) -> list[RawColumn]:
    """A dataset's columns. Those that a reused state was `fitted_on` keep their order and their form."""
    merged, kept = {column.name: column for column in combine(own, widen)}, {}
    for old in (column for column in fitted_on if column.name in merged):
        new = merged[old.name]
        if old.type != "null":
            # A first null must not turn the 7 that a vocabulary holds into 7.0.
            pinned = old.exact or (not old.nulls and old.type == new.type)
            new = replace(_both(old, new, widen), exact=pinned or new.exact)
        kept[old.name] = new
        if new.is_text and not old.is_text and old.type != "null":
            raise DataError(
                f"The column {old.name!r} is text now, but was {old.type} when the earlier state was fitted. "
                "Fit again, or set its type in read_options['column_types']."
            )
    columns = {**kept, **merged, **kept}.values()
    return [replace(c, nulls=c.null_form is not None, exact=c.null_form == "nullable") for c in columns]


def mixed_in(raw: Iterable[RawColumn], splitting: Splitting) -> list[str]:
    """The mixed columns that a row's split depends on."""
    return sorted(column.name for column in raw if column.mixed and splitting.hashes(column.name))


def look_alike(own: list[RawColumn], seen: list[RawColumn], wanted: list[RawColumn], preparation: Preparation) -> bool:
    """Whether a file with the columns `own`, read as `seen`, gave the rows that it would give if read as `wanted`."""
    names = {column.name for column in own}
    # Categories show only to a transform, and the form of nulls only in pandas and NumPy.
    depth = 2 if not preparation.transform else 3 if preparation.batch_format == "pyarrow" else 4
    one, other = ([facts[:depth] for facts in as_seen(columns) if facts[0] in names] for columns in (seen, wanted))
    return one == other
