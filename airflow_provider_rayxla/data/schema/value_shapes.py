"""What a text value can be read as, judged by its shape, which is the value with its digits replaced by nines.

A column of a million numbers has a few dozen shapes, so rules written in Python can cover every row at little cost.
Zeros in the first two characters are kept. They tell the code 007 from the number 700, and show that the point in 0.123
does not separate thousands.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from time import strptime
from typing import NamedTuple

import numpy as np
import pyarrow as pa

NUMBERS = (".", ",")
"""The readings of numbers, named by their decimal mark."""
# The readings of dates and times: ISO 8601 without and with a time zone, and other formats by the order of year, month
# and day.
ISO = ("iso", "zoned")
ORDERS = ("ymd", "dmy", "mdy")

TRUE_WORDS = ("true", "t", "yes", "y", "1")
FALSE_WORDS = ("false", "f", "no", "n", "0")
_SPACES = " \u00a0\u202f\u2009"
_APOSTROPHES = "'\u2019"
_NINES = bytes.maketrans(b"012345678", b"9" * 9)
_ZEROS_AND_NINES = bytes.maketrans(b"12345678", b"9" * 8)
_NOT_FINITE = re.compile(r"[-+]?(inf|infinity|nan)", re.IGNORECASE)
_IDENTIFIER = re.compile(r"0\d.*|\+\d{8,}|\d+[eE]\d{3,}")
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?P<time>[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(?P<zone>Z|[-+]\d\d(:?\d\d)?)?)?")
_TIME = re.compile(r"(?P<gap>,? |T)\d\d?:\d\d(?P<seconds>:\d\d(?P<part>\.\d{1,6})?)?(?P<half> ?[AP]M)?$", re.I)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_LONG_MONTH = "(january|february|march|april|june|july|august|september|october|november|december)"
_PARTS = {"%d": r"\d\d?", "%m": r"\d\d?", "%Y": r"\d{4}", "%b": _MONTH, "%B": _LONG_MONTH}
_DATES = [
    (order, format, re.compile(re.sub("%.", lambda part: _PARTS[part[0]], re.escape(format)), re.IGNORECASE))
    for order, formats in {
        "ymd": ("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d"),
        "dmy": ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y"),
        "mdy": ("%m/%d/%Y", "%m-%d-%Y", "%b %d, %Y", "%B %d, %Y"),
    }.items()
    for format in formats
]


class Form(NamedTuple):
    """How a shape is written, under one reading."""

    fraction: bool = False
    """Whether it needs a float rather than an integer, or a timestamp rather than a date."""
    plain: bool = True
    """Whether Arrow can parse it as it is, without separators being removed or replaced."""
    digits: int = 0
    """The number of digits of an integer, or of the fraction of a second."""
    format: str = ""


def shape_of(value: str) -> str:
    data = value.encode()
    return (data[:2].translate(_ZEROS_AND_NINES) + data[2:].translate(_NINES)).decode()


def one_of_each(values: pa.Array) -> list[str]:
    """Return the first value of each shape. The values must not be null or empty."""
    offsets = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, values.offset * 4)
    data = np.frombuffer(values.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]
    nines = np.frombuffer(bytearray(data).translate(_NINES), np.uint8)
    firsts = np.concatenate([offsets[:-1], np.minimum(offsets[:-1] + 1, len(data) - 1)])
    nines[firsts[data[firsts] == ord("0")]] = ord("0")
    shapes = pa.StringArray.from_buffers(len(values), pa.py_buffer(offsets), pa.py_buffer(nines)).dictionary_encode()
    places = np.searchsorted(np.maximum.accumulate(shapes.indices.to_numpy()), np.arange(len(shapes.dictionary)))
    return list(values.take(places).to_pylist())


def group_marks(decimal: str, thousands: str | None) -> str:
    """Return the characters that may separate the thousands in a number with this decimal mark."""
    if thousands is None:
        return ("," if decimal == "." else ".") + _SPACES + _APOSTROPHES
    return {" ": _SPACES, "'": _APOSTROPHES}.get(thousands, thousands)


def _number(shape: str, decimal: str, thousands: str | None) -> Form | None:
    if _NOT_FINITE.fullmatch(shape):
        return Form(fraction=True)
    marks = group_marks(decimal, thousands)
    # Indian numbers have groups of two digits, as in 12,34,567.
    grouped = rf"|9\d?\d?(?P<mark>[{marks}])\d{{3}}(?:(?P=mark)\d{{3}})*" if marks else ""
    grouped += r"|9\d?(?:,\d\d)+,\d{3}" if "," in marks else ""
    found = re.fullmatch(
        rf"(?P<sign>[-+\u2212]?)(?=[{decimal}]?\d)(?P<whole>[09]*{grouped})"
        rf"(?P<rest>(?P<point>[{decimal}]\d*)?([eE][-+]?\d+)?)",
        shape,
        re.ASCII,
    )
    if not found:
        return None
    digits = sum(map(str.isdigit, found["whole"]))
    plain = found["sign"] in "-" and digits == len(found["whole"]) and (decimal == "." or not found["point"])
    return Form(bool(found["rest"]), plain, 0 if found["rest"] else digits)


def _dates(shape: str) -> dict[str, Form]:
    forms = {}
    if iso := _ISO.fullmatch(shape):
        part = re.search(r"\.(\d+)", shape)
        forms["zoned" if iso["zone"] else "iso"] = Form(bool(iso["time"]), digits=len(part[1]) if part else 0)
    clock = ""
    if time := _TIME.search(shape):
        shape = shape[: time.start()]
        clock = time["gap"] + ("%I:%M" if time["half"] else "%H:%M")
        if time["seconds"]:
            clock += ":%S"
        if time["part"]:
            clock += ".%f"
        if time["half"]:
            clock += time["half"][:-2] + "%p"
    for order, format, pattern in _DATES:
        if pattern.fullmatch(shape):
            forms[order] = Form(bool(clock), format=format + clock)
    return forms


@lru_cache(maxsize=4096)
def forms_of(shape: str, thousands: str | None, declared: bool) -> Mapping[str, Form]:
    """Return every reading that fits a shape. If the type is `declared`, 007 may also be 7, and yes may be true."""
    if len(shape) > 400:
        return {}
    forms = _dates(shape)
    if declared or not _IDENTIFIER.fullmatch(shape):
        forms |= {mark: form for mark in NUMBERS if (form := _number(shape, mark, thousands))}
    if shape.lower() in ((*TRUE_WORDS, *FALSE_WORDS, "9") if declared else ("true", "false")):
        forms["bool"] = Form()
    return forms


def date_formats(values: Sequence[str]) -> list[str]:
    """The formats that fit all of these dates, which no reading takes. Only the user can tell which is meant."""

    def fits(format: str) -> bool:
        try:
            return all(strptime(value, format) for value in values)
        except ValueError:
            return False

    mark = next(character for character in values[0] if not character.isalnum())
    orders = ("%d %m %y", "%m %d %y", "%y %m %d", "%d %b %y", "%y %b %d", "%d %m %Y", "%m %d %Y")
    times = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    return list(filter(fits, (order.replace(" ", mark) + time for order in orders for time in times)))
