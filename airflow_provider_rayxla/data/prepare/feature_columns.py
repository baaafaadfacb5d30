"""`feature_columns`: the raw columns that a prediction needs, and the check on real rows that they are enough."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.data.schema.columns import same_values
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
    """For rows to predict on that lack some of the `needed` columns, which are `declared` or all those of training."""
    said = f"The rows lack {name_some(map(repr, absent), 20)}"
    if declared:
        return DataError(f"{said}, which a prediction needs, by feature_columns. Add what is missing to the rows.")
    rest = sorted(set(needed) - set(absent), key=list(needed).index)
    if not rest:
        return DataError(f"{said}: they have none of the columns that the model was trained with.")
    return DataError(
        f"{said}, which the model was trained with. Add what is missing to the rows. If a prediction does not need it, "
        f"as with a label, pass feature_columns={rest!r} to this prediction, or to RayPreprocessOperator for the "
        "models to come."
    )


@dataclass(frozen=True)
class Effect:
    """What becomes of the prepared columns when the raw ones in `left_out` are taken from real rows.

    Those that are `gone` are not returned at all. Those that `changed` have other values, and `constant` says whether
    each of them then has one value in all rows. `intact` ones are as before.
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
        """Only the label may suffer: the transform leaves it out, or puts a constant such as 0 in its place.

        A feature that is taken for the label does no harm, since the model gets no withheld column.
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
    """Rows from all over the table, and for each column that is left out, those in which it is likeliest to matter."""
    if len(rows) <= _SAMPLE_ROWS:
        return rows
    chosen = set(np.linspace(0, len(rows) - 1, _SAMPLE_ROWS).astype(np.int64).tolist())
    for name in left_out:
        values = rows[name].combine_chunks()
        values = values.indices if pa.types.is_dictionary(values.type) else values
        chosen.add(pc.index(values.is_valid(), True).as_py())
        # Nested values have no order.
        with suppress(pa.ArrowNotImplementedError):
            telling = [*pc.min_max(values).values(), *values.unique()[:16]]
            chosen.update(pc.index(values, value).as_py() for value in telling)
    return rows.take(sorted(chosen - {-1}))


def effect_of(transform: Transform, rows: pa.Table, kept: Sequence[str]) -> Effect | None:
    """Run the transform on a sample of real rows, whole and with only the `kept` columns.

    None if there is nothing to compare: no column is left out, or the transform drops every row.
    """
    wanted = set(kept)
    left_out = [name for name in rows.column_names if name not in wanted]
    if not left_out:
        return None
    run, sample = _with_same_draws(transform), sample_of(rows, left_out)
    if not len(whole := run(sample)) and len(sample) < len(rows):
        sample, whole = rows, run(rows)
    if not len(whole):
        return None
    try:
        without = run(sample.drop_columns(left_out))
    except Exception as error:
        cause = as_typed(error)
        raise ConfigurationError(
            f"The transform fails without {name_some(map(repr, left_out), 20)}: {cause.message.rstrip('.')}. Add the "
            "columns that it needs to feature_columns, and let it return the label only when the rows have it.",
            traceback=cause.traceback,
        ) from None
    common = [name for name in whole.column_names if name in without.column_names]
    changed = _changed(whole.select(common), without.select(common))
    if changed:
        # What differs between two runs on the very same rows, as with a generator of the code's own, shows nothing.
        again = run(sample)
        unstable = _changed(whole, again) if again.column_names == whole.column_names else common
        changed = [name for name in changed if name not in unstable]
    gone = [name for name in whole.column_names if name not in common] if len(without) else []
    constant = all(len(set(_as_text(without, name))) == 1 for name in changed)
    return Effect(left_out, gone, changed, [name for name in common if name not in changed], constant)


def _with_same_draws(transform: Transform) -> Transform:
    """Every run gets the same numbers from Python's and NumPy's generators, so random augmentation repeats itself."""
    python_state, numpy_state = random.getstate(), np.random.get_state()

    def run(rows: pa.Table) -> pa.Table:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        return transform(rows)

    return run


def _as_text(table: pa.Table, name: str) -> list[str]:
    return [repr(value) for value in table[name].to_pylist()]


def _changed(whole: pa.Table, without: pa.Table) -> list[str]:
    names = whole.column_names
    if len(whole) == len(without):
        return [name for name in names if not same_values(whole[name], without[name])]
    # A transform that drops rows by their label keeps more of them without it. The others must still be among those.
    first, second = ({name: _as_text(table, name) for name in names} for table in (whole, without))
    if Counter(zip(*first.values(), strict=True)) <= Counter(zip(*second.values(), strict=True)):
        return []
    return [name for name in names if not Counter(first[name]) <= Counter(second[name])] or names
