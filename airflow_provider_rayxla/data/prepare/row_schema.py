"""`row_schema`: the user's pandera schema, applied to raw rows."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from airflow_provider_rayxla.data.prepare import batches
from airflow_provider_rayxla.data.schema import columns
from airflow_provider_rayxla.data.sources.raw import ROW_NUMBER, Pieces
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Recipe
from airflow_provider_rayxla.protocol.errors import ConfigurationError, DataError
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode

# This much of a file is validated at once, which is how far a rule such as `unique` sees.
_BYTES_AT_ONCE = 64 << 20
_MOST_RULES, _MOST_ROWS, _MOST_COLUMNS = 5, 3, 5


@dataclass
class _Broken:
    """One rule that was broken. It has no rows if it concerns a column as a whole."""

    rows: int = 0
    examples: list[str] = field(default_factory=list)


def _short(value: Any) -> str:
    text = repr(value) if isinstance(value, str) else str(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _parse_if_possible(parser: Any, frame: pd.DataFrame) -> Any:
    try:
        return parser(frame).parser_output
    except (KeyError, AttributeError, NameError):
        return frame


class RowSchema:
    """The schema only judges the rows. What it would coerce or drop reaches the transform as it was."""

    def __init__(self, recipe: Recipe, raw: list[RawColumn], code: ArchivedCode | None) -> None:
        assert recipe.preparation.row_schema is not None
        self.reference, self.raw = recipe.preparation.row_schema.reference, raw
        try:
            import pandera.pandas as pandera
        except ImportError:
            raise ConfigurationError(
                "row_schema needs the package pandera, on the cluster and wherever the model predicts. Install it "
                "there."
            ) from None
        found = building.resolve(self.reference, "row_schema", code)
        schema = found.to_schema() if isinstance(found, type) and issubclass(found, pandera.DataFrameModel) else found
        if not isinstance(schema, pandera.DataFrameSchema):
            raise ConfigurationError(
                f"row_schema is {self.reference!r}, which is neither a DataFrameSchema nor a DataFrameModel of "
                "pandera.pandas."
            )
        self._skipped = {column.name for column in raw if column.join is not None and column.name not in schema.columns}
        self._is_partial = recipe.predicting and bool(recipe.feature_columns)
        if self._is_partial:
            # A prediction's rows need not have the label, or may have it as nulls.
            needed = {*recipe.feature_columns, *recipe.preparation.key_columns}
            self._skipped |= {column.name for column in raw if column.join is None and column.name not in needed}
            given = {column.name for column in raw} - self._skipped
            schema = schema.update_columns({name: {"required": False} for name in schema.columns if name not in given})
        self._schema, self._errors = copy.copy(schema), pandera.errors.SchemaErrors
        self._schema.drop_invalid_rows = False
        if self._is_partial:
            self._schema.parsers = [pandera.Parser(partial(_parse_if_possible, parser)) for parser in schema.parsers]
        # A model's transform does not see columns that training lacked, and so neither does its schema.
        self._known = {column.name for column in raw} if recipe.contract else None

    def _add_failures(self, rows: pa.Table, broken: dict[str, _Broken]) -> None:
        numbers = rows[ROW_NUMBER].to_numpy() if ROW_NUMBER in rows.column_names else np.arange(len(rows))
        wanted = (self._known or set(rows.column_names)) - {ROW_NUMBER, *self._skipped}
        names = [name for name in rows.column_names if name in wanted]
        frame = batches.to_batch(rows.select(names).take(np.argsort(numbers)), "pandas", self.raw)
        frame.index = pd.Index(np.sort(numbers) + 1)
        try:
            self._schema.validate(frame, lazy=True)
            return
        except self._errors as error:
            failures = error.failure_cases
        is_of_frame = failures["schema_context"] == "DataFrameSchema"
        if self._is_partial:
            # A rule may need a column that a prediction does not have.
            raised = failures["failure_case"].astype(str).str.match(r"(Key|Attribute|UndefinedVariable)Error\(")
            failures = failures[~raised]
        failures = failures.assign(
            column=failures["column"].mask(is_of_frame).fillna(""), check=failures["check"].astype(str)
        )
        for (column, check), cases in failures.groupby(["column", "check"], sort=False):
            rule = broken.setdefault(f"{check} of {column!r}" if column else check, _Broken())
            failed = sorted(set(cases["index"].dropna()) & set(frame.index))
            rule.rows += len(failed)
            shown = list(dict.fromkeys([*([column] if column in frame else []), *frame.columns]))[:_MOST_COLUMNS]
            examples = [
                f"row {row} ({', '.join(f'{name}={_short(frame.at[row, name])}' for name in shown)})"
                for row in map(int, failed[:_MOST_ROWS])
            ]
            rule.examples = [*rule.examples, *(examples or map(_short, cases["failure_case"]))][:_MOST_ROWS]

    def _refuse(self, broken: dict[str, _Broken], whose: str = "") -> None:
        if not broken:
            return
        lines = [
            f"{name} fails for "
            f"{f'{rule.rows:,} row(s), such as ' if rule.rows else ''}{'; '.join(dict.fromkeys(rule.examples))}."
            for name, rule in list(broken.items())[:_MOST_RULES]
        ]
        more = [f"{len(broken) - _MOST_RULES} more rules fail."] if len(broken) > _MOST_RULES else []
        raise DataError(
            "\n".join([f"The rows{whose} do not meet the row_schema {self.reference}: {lines[0]}", *lines[1:], *more])
        )

    def check(self, rows: pa.Table) -> None:
        self._add_failures(rows, broken := dict[str, _Broken]())
        self._refuse(broken)

    def checked(self, pieces: Pieces, name: str) -> Pieces:
        """Pass on a file's rows once they are known to be valid. After a fault, the rest is read only to count."""
        broken: dict[str, _Broken] = {}
        for some in _chunks(pieces):
            self._add_failures(columns.concatenate(some, optional_columns=True), broken)
            if not broken:
                yield from some
        self._refuse(broken, f" of {name}")


def _chunks(pieces: Pieces) -> Iterable[list[tuple[str, pa.Table]]]:
    chunk, size = [], 0
    for split, rows in pieces:
        chunk.append((split, rows))
        if (size := size + rows.nbytes) > _BYTES_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
