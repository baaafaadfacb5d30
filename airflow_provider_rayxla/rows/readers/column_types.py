"""The type of a column of text: the first reading that fits every value in the file, and loses nothing."""

from __future__ import annotations

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayxla.rows.readers import conversions, shapes
from airflow_provider_rayxla.rows.readers.conversions import EXACT_IN_FLOAT
from airflow_provider_rayxla.rows.readers.shapes import ISO, NUMBERS, ORDERS, Form
from airflow_provider_rayxla.rows.readers.source import Source, setting, shown

_PROBE = 16
_SHORT_DATE = re.compile(r"\d\d?([/-])(\d\d?|[A-Za-z]{3})\1\d\d|\d\d\.\d\d\.\d\d")
_DRESSED = re.compile(r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]*( ?[%$€£¥]|-)|\(\d[\d.,]*\)|[\uff10-\uff19][\d\uff0e]*")


class Refusal(Exception):
    """A value that stops the reading. The reader adds where it stands."""

    def __init__(self, column: str, value: object, complaint: str) -> None:
        super().__init__(f"{shown(str(value))} in the column {column!r} {complaint}")
        self.column, self.value = column, value


class Column:
    """Observes all of a file's values, is settled, and then converts them. No readings left means text."""

    def __init__(self, name: str, source: Source) -> None:
        self.name, self.source = name, source
        self.declared: str | None = source.options.get("column_types", {}).get(name)
        self.format: str | None = source.options.get("date_formats", {}).get(name)
        self.thousands: str | None = source.options.get("thousands")
        self.readings: dict[str, set[Form]] = {reading: set() for reading in self._candidates()}
        self.empty = True
        self.telling: str | None = None
        """A value that shows which decimal mark the column has, or that it is in doubt."""
        self._first = ""
        self._has_digits = False
        self._largest: float = 0

    def _candidates(self) -> Sequence[str]:
        decimal = self.source.options.get("decimal") or {",": ".", ".": ","}.get(self.thousands or "")
        numbers = (decimal,) if decimal else NUMBERS
        if self.format or self.declared == "string":
            return ()
        if self.declared is None:
            return (*numbers, "bool", *ISO, *ORDERS)
        return {"bool": ("bool",), "date": ISO + ORDERS, "timestamp": ISO + ORDERS}.get(self.declared, numbers)

    def _forms(self, shape: str) -> dict[str, Form]:
        forms = shapes.forms_of(shape, self.thousands, self.declared is not None)
        return {reading: form for reading, form in forms.items() if reading in self.readings}

    def observe(self, values: pa.Array) -> None:
        """Narrow the readings by trimmed text with its nulls, or by numbers that Arrow parsed as `native_type`."""
        if not self.readings or values.null_count == len(values):
            return
        if not pa.types.is_string(values.type):
            if pa.types.is_integer(values.type):
                self._largest = max(self._largest, conversions.magnitude(values))
            return
        present = values.drop_null() if values.null_count else values
        probe = present[:_PROBE].to_pylist()
        self._first = self._first or probe[0]
        # Most text shows in the first few values, and its shapes are as many as its rows.
        if self._narrow(list(dict.fromkeys(map(shapes.shape_of, probe))), present) and len(present) > _PROBE:
            self._narrow(shapes.shapes_of(present), present)
        if self.readings:
            self._check_values(present)
        self.empty = False

    def _narrow(self, found: Sequence[str], values: pa.Array) -> bool:
        for shape in found:
            forms = self._forms(shape)
            if not forms:
                self._become_text(_with_shape(values, shape), values)
                return False
            if "." in self.readings and "," in self.readings and forms.get(".") != forms.get(","):
                decisive = "." not in forms or "," not in forms
                self.telling = _with_shape(values, shape) if decisive or not self.telling else self.telling
            self._has_digits = self._has_digits or "9" in shape or "0" in shape
            self.readings = {name: seen | {forms[name]} for name, seen in self.readings.items() if name in forms}
        return True

    def _check_values(self, values: pa.Array) -> None:
        """What shapes cannot tell: how large a number is, and whether a date is in the calendar."""
        for reading, forms in list(self.readings.items()):
            if reading in NUMBERS and max(form.digits for form in forms) > 15:
                self._measure(self._plain(values, reading))
            elif reading in ISO or (reading in ORDERS and "iso" not in self.readings):
                try:
                    self._as(values, reading)
                except ValueError:
                    if len(self.readings) == 1:
                        self._become_text(self._refused(values, reading), values)
                    self.readings.pop(reading, None)

    def _measure(self, numbers: pa.Array) -> None:
        whole = numbers.filter(pc.ascii_is_decimal(pc.ascii_ltrim(numbers, "-")))
        try:
            self._largest = max(self._largest, min(conversions.magnitude(whole.cast(pa.int64())), 2**63 - 1))
        except ValueError:
            self._largest = 2**63

    def _become_text(self, value: str, values: pa.Array) -> None:
        if self.declared:
            raise self._misfit(value)
        self.readings = {}
        sample = values[:_PROBE].to_pylist()
        fitting = sum(bool(shapes.forms_of(shapes.shape_of(other), self.thousands, False)) for other in sample)
        if _SHORT_DATE.fullmatch(value):
            fix = setting(date_formats={self.name: "%d/%m/%y"})
            self.source.note(f"the column {self.name!r} stays text: {value!r} needs its format, as in {fix}.")
        elif _DRESSED.fullmatch(value):
            self.source.note(f"the column {self.name!r} is text because of {shown(value)}. A transform can convert it.")
        elif not self.empty or fitting * 2 > len(sample):
            fix = (
                f"For one type in all files, set {setting(column_types={self.name: 'string'})}."
                if value.isdigit()
                else f"If that means a missing value, set {setting(null_values=[value[:60]])}."
            )
            self.source.note(f"the column {self.name!r} is text because of {shown(value)}. {fix}")

    def _misfit(self, value: object) -> Refusal:
        wanted = f"does not fit the format {self.format!r}" if self.format else f"is not {self.declared or 'in range'}"
        fixes = "date_formats" if self.format else "column_types, decimal, date_formats"
        return Refusal(self.name, value, f"{wanted}. Check {fixes} and null_values in read_options.")

    @property
    def marks(self) -> list[str]:
        """The decimal marks that are still possible, if they make a difference."""
        return [mark for mark in NUMBERS if mark in self.readings] if self.telling else []

    @property
    def native_type(self) -> pa.DataType | None:
        """The type as which Arrow may parse further blocks by itself, which is faster than going through text."""
        reading = next(iter(self.readings), None)
        if self.declared or not self._has_digits or reading not in NUMBERS or len(self.marks) > 1:
            return None
        forms = self.readings[reading]
        if not all(form.plain for form in forms) or self._largest > EXACT_IN_FLOAT:
            return None
        return pa.float64() if any(form.fraction for form in forms) else pa.int64()

    def settle(self, decimal: str | None) -> None:
        """Leave one reading or none. `decimal` is the mark that the rest of the file has, if it shows one."""
        if len(self.marks) > 1:
            if decimal is None:
                either = f"{setting(decimal='.')} or {setting(decimal=',')}"
                raise Refusal(self.name, self.telling, f"may have a decimal mark or a thousands mark. Set {either}.")
            self.readings = {decimal: self.readings[decimal]}
        if not self.empty and "dmy" in self.readings and "mdy" in self.readings:
            dates = setting(date_formats={self.name: min(form.format for form in self.readings["dmy"])})
            text = setting(column_types={self.name: "string"})
            raise Refusal(self.name, self._first, f"may have the day or the month first. Set {dates} or {text}.")
        self.readings = dict(list(self.readings.items())[:1])
        if not self.declared and not self.empty and any(mark in self.readings for mark in NUMBERS):
            fraction = any(form.fraction for forms in self.readings.values() for form in forms)
            if not self._has_digits:
                self.readings = {}
            elif self._largest > (EXACT_IN_FLOAT if fraction else 2**63 - 1):
                self.source.note(f"the column {self.name!r} is text, as a number type would round its longest values.")
                self.readings = {}

    @property
    def is_text(self) -> bool:
        return not self.readings and not self.format

    def convert(self, values: pa.Array) -> pa.Array:
        """For a column that is not text."""
        if self.empty and not self.format:
            return pa.nulls(len(values), conversions.arrow_type(self.declared) if self.declared else None)
        reading = next(iter(self.readings), "")
        try:
            return self._typed(values, reading)
        except ValueError:
            raise self._misfit(conversions.first_refused(values, lambda some: self._typed(some, reading))) from None

    def _refused(self, values: pa.Array, reading: str) -> str:
        return str(conversions.first_refused(values, lambda some: self._as(some, reading)))

    def _plain(self, values: pa.Array, mark: str) -> pa.Array:
        if all(form.plain for form in self.readings[mark]):
            return values
        return conversions.plain_numbers(values, mark, shapes.group_marks(mark, self.thousands))

    def _typed(self, values: pa.Array, reading: str) -> pa.Array:
        typed = self._as(values, reading)
        if self.declared is None or (self.declared == "timestamp" and pa.types.is_timestamp(typed.type)):
            return typed
        return typed.cast(conversions.arrow_type(self.declared))

    def _as(self, values: pa.Array, reading: str) -> pa.Array:
        if reading == "bool":
            return conversions.to_bool(values)
        forms = (
            {Form(bool(re.search("%[HI]", self.format)), format=self.format)} if self.format else self.readings[reading]
        )
        fraction = any(form.fraction for form in forms)
        if reading in NUMBERS:
            numbers = self._plain(values, reading)
            if self.declared and "int" in self.declared:
                whole = pc.replace_substring_regex(numbers, r"\.0*$", "") if fraction else numbers
                return whole.cast(conversions.arrow_type(self.declared))
            return numbers.cast(pa.float64() if fraction or self.declared else pa.int64())
        if reading in ISO:
            unit = "ns" if max(form.digits for form in forms) > 6 else "us"
            return values.cast(pa.timestamp(unit, "UTC" if reading == "zoned" else None) if fraction else pa.date32())
        times = conversions.to_timestamps(values, sorted({form.format for form in forms}))
        return times if fraction else times.cast(pa.date32())


def _with_shape(values: pa.Array, shape: str) -> str:
    for start in range(0, len(values), 4 * _PROBE):
        for value in values[start : start + 4 * _PROBE].to_pylist():
            if shapes.shape_of(value) == shape:
                return str(value)
    return shape


def settle(columns: Sequence[Column], source: Source, delimiter: str) -> None:
    """A file has one decimal mark, so a column of values like 1.234 follows the columns that leave no doubt."""
    sure = {column.marks[0]: column for column in columns if len(column.marks) == 1}
    doubts = [column.telling or "" for column in columns if len(column.marks) > 1]
    if len(sure) > 1:
        raise Refusal(
            sure[","].name,
            sure[","].telling,
            f"suggests decimal commas, but {sure['.'].telling!r} in {sure['.'].name!r} decimal points. "
            f"Set {setting(decimal='.')} or {setting(decimal=',')}; the other column is then text.",
        )
    decimal = next(iter(sure), None)
    if decimal == "," and delimiter == ",":
        fix = setting(decimal=".")
        source.note(f"read {sure[','].telling!r} in {sure[','].name!r} as a number. To keep it as text, set {fix}.")
    # Where the comma is the decimal mark, spreadsheets separate with semicolons.
    if decimal is None and doubts and delimiter != ";" and not any("," in value for value in doubts):
        decimal = "."
        if delimiter != ",":
            source.note(
                f"took the point in {doubts[0]!r} for a decimal mark. If it is not, set {setting(decimal=',')}."
            )
    for column in columns:
        column.settle(decimal)
