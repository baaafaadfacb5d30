"""`feature_columns`: the raw columns that a prediction needs, and the check on real rows that they are enough."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.schema.columns import among, same_values
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError, did_you_mean, name_some
from airflow_provider_rayxla.usercode.building import as_typed

Transform = Callable[[pa.Table], pa.Table]

_SAMPLE_ROWS = 128


def check_names(features: Sequence[str], known: Sequence[str]) -> None:
    for name in sorted(set(features) - set(known)):
        raise ConfigurationError(
            f"feature_columns names {name!r}, which is not among the raw columns of the training data: "
            f"{name_some(known, 20)}.{did_you_mean(name, known)}"
        )


def lacking(absent: Sequence[str], needed: Sequence[str], *, declared: bool) -> DataError:
    """Return the error for rows to predict on that lack some of the `needed` columns.

    If `declared`, those are the user's `feature_columns`. Otherwise they are all the columns of training.
    """
    problem = f"The rows lack {name_some(map(repr, absent), 20)}"
    if declared:
        return DataError(f"{problem}, which a prediction needs, by feature_columns. Add what is missing to the rows.")
    rest = sorted(set(needed) - set(absent), key=list(needed).index)
    if not rest:
        return DataError(f"{problem}: they have none of the columns that the model was trained with.")
    return DataError(
        f"{problem}, which the model was trained with. Add what is missing to the rows. If a prediction does not "
        f"need it, as with a label, pass feature_columns={rest!r} to this prediction, or to RayPreprocessOperator "
        "for the models to come."
    )


@dataclass(frozen=True)
class Effect:
    """What happens to the prepared columns when the raw columns in `left_out` are removed from real rows.

    The columns in `gone` are not returned at all, those in `changed` have other values, and those in `intact` are as
    before. `constant` says whether every changed column then has the same value in all rows.
    """

    left_out: list[str]
    gone: list[str]
    changed: list[str]
    intact: list[str]
    constant: bool = False

    @property
    def withheld(self) -> list[str]:
        return [*self.gone, *self.changed]

    def refuse_unless_label(self) -> None:
        """Raise unless only the label is affected: the transform omits it, or fills it with a constant.

        Mistaking a feature for the label gives no wrong prediction, because the model never gets a withheld column.
        """
        stands_in_for_label = self.constant and not self.gone
        if self.intact and (not self.changed or stands_in_for_label):
            return
        raise ConfigurationError(
            f"feature_columns leaves out {name_some(map(repr, self.left_out), 20)}, but without that the transform "
            f"gives other values for {name_some(map(repr, self.changed or self.gone))}. Add the columns that it needs "
            "to feature_columns, and let it return the label only when the rows have it."
        )


def sample_of(rows: pa.Table, left_out: Sequence[str]) -> pa.Table:
    """Pick evenly spaced rows, and add those where a column that is left out is most likely to matter.

    These are the rows with its first value that is not null, its extremes, and its first few distinct values.
    """
    if len(rows) <= _SAMPLE_ROWS:
        return rows
    chosen = set(np.linspace(0, len(rows) - 1, _SAMPLE_ROWS).astype(np.int64).tolist())
    for name in left_out:
        values = rows[name].combine_chunks()
        values = values.indices if pa.types.is_dictionary(values.type) else values
        chosen.add(pc.index(values.is_valid(), True).as_py())
        # Arrow cannot find the extremes of lists or structs.
        with suppress(pa.ArrowNotImplementedError):
            notable = [*pc.min_max(values).values(), *values.unique()[:16]]
            chosen.update(pc.index(values, value).as_py() for value in notable)
    return rows.take(sorted(chosen - {-1}))


def effect_of(transform: Transform, rows: pa.Table, kept: Sequence[str], *, samples: bool = True) -> Effect | None:
    """Call the transform on a sample of real rows, with all columns and with only the `kept` ones, and compare.

    Return None if there is nothing to compare, because no column is left out or the transform drops every row.
    """
    wanted = set(kept)
    left_out = [name for name in rows.column_names if name not in wanted]
    if not left_out:
        return None
    apply, sample = _with_same_rng_state(transform), sample_of(rows, left_out) if samples else rows
    if not len(whole := apply(sample)) and len(sample) < len(rows):
        sample, whole = rows, apply(rows)
    if not len(whole):
        return None
    try:
        without = apply(sample.drop_columns(left_out))
    except Exception as error:
        cause = as_typed(error)
        raise ConfigurationError(
            f"The transform fails without {name_some(map(repr, left_out), 20)}: {cause.message.rstrip('.')}. Add the "
            "columns that it needs to feature_columns, and let it return the label only when the rows have it.",
            traceback=cause.traceback,
        ) from None
    common = among(whole.column_names, without)
    changed = _changed(whole.select(common), without.select(common))
    if changed:
        # A column may differ even between two calls on the same rows, for example if the transform has a random
        # generator of its own. Such a column says nothing about the columns that were left out.
        again = apply(sample)
        unstable = _changed(whole, again) if again.column_names == whole.column_names else common
        changed = [name for name in changed if name not in unstable]
    gone = [name for name in whole.column_names if name not in common] if len(without) else []
    constant = all(len(set(_as_text(without, name))) == 1 for name in changed)
    return Effect(left_out, gone, changed, [name for name in common if name not in changed], constant)


def _with_same_rng_state(transform: Transform) -> Transform:
    """Start every call from the same RNG state of Python and NumPy, so that random augmentation is repeatable."""
    python_state, numpy_state = random.getstate(), np.random.get_state()

    def apply(rows: pa.Table) -> pa.Table:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        return transform(rows)

    return apply


def _as_text(table: pa.Table, name: str) -> list[str]:
    return [repr(value) for value in table[name].to_pylist()]


def _changed(whole: pa.Table, without: pa.Table) -> list[str]:
    names = whole.column_names
    if len(whole) == len(without):
        return [name for name in names if not same_values(whole[name], without[name])]
    # A transform that filters rows by their label keeps more rows when the label is absent. That is fine as long as the
    # rows that it kept before are still among them.
    first, second = ({name: _as_text(table, name) for name in names} for table in (whole, without))
    if Counter(zip(*first.values(), strict=True)) <= Counter(zip(*second.values(), strict=True)):
        return []
    return [name for name in names if not Counter(first[name]) <= Counter(second[name])] or names
