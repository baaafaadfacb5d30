"""Merging the raw columns of each file into one list for the whole dataset.

Airflow uses this too, and may have no pyarrow. So the rule for two different types is not here: it is passed in as
`widen`, which in a job is `data.schema.raw_types.widen`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from airflow_provider_rayxla.protocol.contract import MOST_CATEGORIES, RawColumn, as_seen
from airflow_provider_rayxla.protocol.dataset import Preparation, Splitting
from airflow_provider_rayxla.protocol.errors import DataError

Widen = Callable[[RawColumn, RawColumn], RawColumn]


def _merged(one: RawColumn, other: RawColumn, widen: Widen) -> RawColumn:
    """Merge two descriptions of one column. A column that has only nulls takes the type of the other."""
    typed = [column for column in (one, other) if column.type != "null"] or [one]
    wider = typed[0] if typed[0].type == typed[-1].type else widen(one, other)
    lists = [column.categories for column in typed if column.categories is not None]
    words = list(dict.fromkeys(word for some in lists for word in some))
    categories = words if len(lists) == len(typed) and len(words) <= MOST_CATEGORIES else None
    every = (wider, one, other)
    wider = replace(wider, mixed=any(c.mixed for c in every), moves_rows=any(c.moves_rows for c in every))
    return replace(wider, nulls=one.nulls or other.nulls, exact=one.exact or other.exact, categories=categories)


def combine(own: Iterable[list[RawColumn]], widen: Widen) -> list[RawColumn]:
    """Return the columns that the files would have if they were one file. `own` has each file's columns."""
    merged: dict[str, RawColumn] = {}
    for column in (column for columns in own for column in columns):
        known = merged.setdefault(column.name, column)
        merged[column.name] = known if known == column else _merged(known, column, widen)
    return list(merged.values())


def merge(own: Iterable[list[RawColumn]], fitted_on: Sequence[RawColumn], widen: Widen) -> list[RawColumn]:
    """Return a dataset's raw columns, from each file's `own`.

    If an earlier state is reused, `fitted_on` has the columns that it was fitted on. Those keep their order, and the
    form in which the transform gets them.
    """
    merged, kept = {column.name: column for column in combine(own, widen)}, {}
    for old in (column for column in fitted_on if column.name in merged):
        new = merged[old.name]
        if old.type != "null":
            # If the state was fitted on integers, they must stay integers when the column gets its first null.
            # Otherwise a vocabulary that holds "7" would be asked for "7.0".
            pinned = old.exact or (not old.nulls and old.type == new.type)
            new = replace(_merged(old, new, widen), exact=pinned or new.exact)
        kept[old.name] = new
        if new.is_text and not old.is_text and old.type != "null":
            raise DataError(
                f"The column {old.name!r} is text now, but was {old.type} when the earlier state was fitted. "
                "Fit again, or set its type in read_options['column_types']."
            )
    columns = {**kept, **merged, **kept}.values()
    return [
        replace(c, nulls=c.null_form is not None, exact=c.null_form == "nullable", join=merged[c.name].join)
        for c in columns
    ]


def mixed_in(raw: Iterable[RawColumn], splitting: Splitting) -> list[str]:
    """Name the columns that decide a row's split and whose files have types that hash differently."""
    return sorted(
        column.name for column in raw if column.mixed and column.join is None and splitting.hashes(column.name)
    )


def look_alike(own: list[RawColumn], seen: list[RawColumn], wanted: list[RawColumn], preparation: Preparation) -> bool:
    """Whether a file's cached rows are still valid although the dataset's raw columns may have changed.

    The file has the columns `own`. It was prepared when the dataset's columns were `seen`, and they are now `wanted`.
    """
    names = {column.name for column in own}
    # `as_seen` gives each column's name, type, categories and form of nulls. Categories matter only if there is a
    # transform, and the form of nulls only if that gets pandas or NumPy batches.
    depth = 2 if not preparation.transform else 3 if preparation.batch_format == "pyarrow" else 4
    one, other = ([facts[:depth] for facts in as_seen(columns) if facts[0] in names] for columns in (seen, wanted))
    return one == other
