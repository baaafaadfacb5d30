"""The formats of source files and their `read_options`.

Airflow checks these before a job starts, so this module must not import pyarrow or pandas.
"""

import codecs
import io
import re
import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json, literal
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean

FILE_FORMATS = ("parquet", "csv", "tsv", "jsonl", "text", "bytes")
TABLE_FORMATS = ("delta", "iceberg")
FORMATS = (*FILE_FORMATS, *TABLE_FORMATS)
# These options choose a table's files. They are kept out of the recipe, because they do not affect how a file is read,
# and a catalog's properties may hold secrets.
TABLE_OPTIONS = ("version", "filter", "catalog")
WHITESPACE = r"\s+"
COLUMN_TYPES = (
    *("string", "large_string", "bool", "date", "date32[day]", "timestamp", "float32", "float64", "null"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
TIMESTAMP_TYPE = re.compile(r"timestamp\[(?P<unit>s|ms|us|ns)(, tz=(?P<zone>[+-]\d\d:\d\d|\w[\w/+-]*))?\]")
"""A timestamp type, spelled as Arrow prints it."""
_TYPE_ALIASES = {"str": "string", "int": "int64", "float": "float64", "double": "float64", "boolean": "bool"}

# What other libraries call these options.
_FOREIGN_NAMES = {
    **dict.fromkeys(("sep", "separator"), "delimiter"),
    **dict.fromkeys(("dtype", "dtypes", "schema"), "column_types"),
    **dict.fromkeys(("parse_dates", "dayfirst", "timestamp_parsers"), "date_formats"),
    "names": "column_names",
    "usecols": "columns",
    "na_values": "null_values",
    "on_bad_lines": "ragged_rows",
}


class _Wanted(Exception):
    """Raised for an invalid value of an option. Its message describes a valid one."""


def _flag(value: Any) -> bool:
    # 0 and 1 are not accepted, because header=0 in pandas means the opposite of header=False.
    if (word := str(value).strip().lower()) not in ("true", "false"):
        raise _Wanted("true or false")
    return word == "true"


def _count(value: Any) -> int:
    if not re.fullmatch(r"[0-9]+", str(value).strip()):
        raise _Wanted("a whole number of at least 0")
    return int(value)


def _character(value: Any) -> str:
    value = "\t" if value in ("\\t", "tab") else value
    if not isinstance(value, str) or not re.fullmatch(r"[\x01-\x7f]", value) or value.isalnum() or value in "\r\n":
        raise _Wanted("one ASCII character that is not a letter, a digit or a line end")
    return value


def _delimiter(value: Any) -> str:
    if value in (WHITESPACE, " +", "whitespace"):
        return WHITESPACE
    with suppress(_Wanted):
        is_long = isinstance(value, str) and len(value) > 1 and value not in ("\\t", "tab")
        return "".join(map(_character, value)) if is_long else _character(value)
    raise _Wanted(f"ASCII characters but for letters, digits and line ends, or {WHITESPACE!r} for runs of spaces")


def _filter(value: Any) -> Any:
    if not isinstance(value := literal(value), str | list | tuple):
        raise _Wanted("a condition in SQL, or a list of (column, operator, value)")
    return value


def _catalog(value: Any) -> Any:
    if not isinstance(value := literal(value), str | Mapping):
        raise _Wanted("the name of a catalog that PyIceberg's configuration has, or a dict of its properties")
    return value


def _quote(value: Any) -> str:
    return "" if value is False or value in ("", "False") else _character(value)


def _one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value not in choices:
            raise _Wanted(f"one of {', '.join(map(repr, choices))}")
        return str(value)

    return check


def _encoding(value: Any) -> str:
    with suppress(LookupError, TypeError, ValueError):
        io.TextIOWrapper(io.BytesIO(), value)  # Refuses codecs that are not for text, such as base64.
        return codecs.lookup(value).name
    raise _Wanted("the name of a text encoding, such as 'utf-8' or 'cp1252'")


def _words(value: Any) -> list[str]:
    value = literal(value)
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise _Wanted("a list of strings")
    return [str(item) for item in items]


def _names(value: Any) -> list[str]:
    names = _words(value)
    if not names or not all(names) or len(set(names)) < len(names):
        raise _Wanted("a list of column names that all differ")
    return names


def _by_column(value: Any, what: str) -> dict[str, str]:
    value = literal(value)
    if not isinstance(value, Mapping) or not all(isinstance(item, str) for item in (*value, *value.values())):
        raise _Wanted(f"a dict from column name to {what}")
    return dict(value)


def _is_type(name: str) -> bool:
    if time := TIMESTAMP_TYPE.fullmatch(name):
        return not time["zone"] or time["zone"][0] in "+-" or time["zone"] in zoneinfo.available_timezones()
    return name in COLUMN_TYPES


def _types(value: Any) -> dict[str, str]:
    types = {name: _TYPE_ALIASES.get(kind, kind) for name, kind in _by_column(value, "type name").items()}
    if odd := [kind for kind in types.values() if not _is_type(kind)]:
        known = ", ".join([*COLUMN_TYPES, "timestamp[ms]", "timestamp[us, tz=UTC]"])
        raise _Wanted(f"a dict of types among {known}, and {odd[0]!r} is none of them")
    return types


def _date_formats(value: Any) -> dict[str, str]:
    what = "a strptime format, such as {'day': '%d/%m/%Y'}"
    formats = _by_column(value, what)
    if not all(re.fullmatch(r"[^%]*(%[aAbBdfHIjmMpSyYz%][^%]*)+", format) for format in formats.values()):
        raise _Wanted(f"a dict from column name to {what}")
    return formats


_DELIMITED = ("csv", "tsv")
_TABULAR = (*_DELIMITED, "jsonl", "parquet")
_OPTIONS: dict[str, tuple[Callable[[Any], Any], Sequence[str]]] = {
    "columns": (_names, (*_TABULAR, *TABLE_FORMATS)),
    "column_types": (_types, (*_TABULAR, *TABLE_FORMATS)),
    "date_formats": (_date_formats, (*_TABULAR, *TABLE_FORMATS)),
    "version": (_count, TABLE_FORMATS),
    "filter": (_filter, TABLE_FORMATS),
    "catalog": (_catalog, ("iceberg",)),
    "hive_columns": (_flag, _TABULAR),
    "encoding": (_encoding, (*_DELIMITED, "jsonl", "text")),
    "skip_rows": (_count, (*_DELIMITED, "text")),
    "skip_footer": (_count, (*_DELIMITED, "text")),
    "keep_blank_lines": (_flag, ("text",)),
    "delimiter": (_delimiter, _DELIMITED),
    "quote": (_quote, _DELIMITED),
    "escape": (_character, _DELIMITED),
    "header": (_flag, _DELIMITED),
    "column_names": (_names, _DELIMITED),
    "decimal": (_one_of(".", ","), _DELIMITED),
    "thousands": (_one_of(",", ".", " ", "'", "_", ""), _DELIMITED),
    "null_values": (_words, (*_TABULAR, *TABLE_FORMATS)),
    "trim": (_flag, _DELIMITED),
    "ragged_rows": (_one_of("error", "fill", "skip"), _DELIMITED),
}


def _checked(format: str | None, key: str, value: Any) -> Any:
    check, formats = _OPTIONS[key]
    if format and format not in formats:
        raise ConfigurationError(f"read_options[{key!r}] is for {', '.join(formats)}, but format is {format!r}.")
    try:
        return check(value)
    except _Wanted as wanted:
        raise ConfigurationError(f"read_options[{key!r}] is {repr(value)[:200]}, but must be {wanted}.") from None


def check_read_options(format: str | None, options: Json) -> Json:
    """Validate the options, and normalize them for the readers and the cache key. Options set to None are dropped."""
    if format is not None and format not in FORMATS:
        near = did_you_mean(str(format), FORMATS)
        raise ConfigurationError(f"format is {format!r}, but must be one of {', '.join(FORMATS)}.{near}")
    for key in options:
        if key not in _OPTIONS:
            near = did_you_mean(_FOREIGN_NAMES.get(key, str(key)), _OPTIONS)
            raise ConfigurationError(f"read_options has no {key!r}.{near or f' It takes {sorted(_OPTIONS)}.'}")
    checked = {
        key: _checked(format, key, value)
        for key, value in sorted(options.items())
        # A template renders None as the text "None". Only in null_values can that text be meant literally.
        if value is not None and (value != "None" or key == "null_values")
    }
    marks = {"quote": '"', **checked}
    for one, other in (("decimal", "thousands"), ("delimiter", "quote"), ("delimiter", "escape"), ("quote", "escape")):
        if one in marks and marks.get(other) and marks[other] in marks[one].replace(WHITESPACE, " "):
            raise ConfigurationError(f"read_options has {marks[other]!r} as both {one} and {other}. They must differ.")
    return checked
