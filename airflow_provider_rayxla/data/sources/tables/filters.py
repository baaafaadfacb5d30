"""Parsing `read_options["filter"]` into a condition.

The filter is parsed here because deltalake and PyIceberg accept different dialects, and the cluster, which applies it
to the rows, has neither library.
"""

import re
from collections.abc import Callable
from typing import Any, NoReturn

import pyarrow as pa

from airflow_provider_rayxla.data.readers.filtering import typed
from airflow_provider_rayxla.protocol.conditions import Condition, comparisons, negated
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean

_TOKEN = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|-?[\d.]+(?:[eE][-+]?\d+)?(?!\w)|\w+|[<>!=]=|<>|\S""")
_COMPARISONS = {**{sign: sign for sign in ("=", "!=", "<", "<=", ">", ">=")}, "==": "=", "<>": "!="}


def _refuse(cause: str) -> NoReturn:
    raise ConfigurationError(
        f"read_options['filter'] {cause}. It compares columns with values, by =, !=, <, <=, >, >=, IN, BETWEEN or "
        "IS NULL, joined by AND, OR and NOT, as in \"day >= '2026-01-01' AND shop IN (1, 2)\"."
    )


class _Sql:
    """A recursive descent parser for the supported subset of SQL. The next token is the last in `_tokens`."""

    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.findall(text)[::-1]

    def _takes(self, *words: str) -> bool:
        """Consume the next tokens if they are these words, and return whether they were."""
        found = [token.lower() for token in self._tokens[: -len(words) - 1 : -1]] == list(words)
        if found:
            del self._tokens[-len(words) :]
        return found

    def _next(self, pattern: str, wanted: str) -> str:
        if not self._tokens or not re.fullmatch(pattern, self._tokens[-1], re.IGNORECASE | re.DOTALL):
            _refuse(f"has {repr(self._tokens[-1]) if self._tokens else 'nothing'} where {wanted} should be")
        return str(self._tokens.pop())

    def whole(self) -> Condition:
        condition = self._joined("or")
        if self._tokens:
            self._next("", "its end")
        return condition

    def _joined(self, word: str) -> Condition:
        parts: list[Condition] = []
        while not parts or self._takes(word):
            parts.append(self._joined("and") if word == "or" else self._single())
        return [word, *parts] if parts[1:] else parts[0]

    def _single(self) -> Condition:
        if self._takes("not"):
            return negated(self._single())
        if self._takes("("):
            inner = self._joined("or")
            self._next(r"\)", "')'")
            return inner
        name = self._next(r'[^\W\d]\w*|".+"|`.+`', "a column")
        return self._test(name[1:-1].replace('""', '"') if name[0] in '"`' else name)

    def _test(self, column: str) -> Condition:
        if self._takes("not"):
            return negated(self._test(column))
        for words in ("is null", "is not null"):
            if self._takes(*words.split()):
                return [words, column]
        if self._takes("between"):
            low, _, high = self._value(), self._next("and", "AND"), self._value()
            return ["and", [">=", column, low], ["<=", column, high]]
        if self._takes("in", "("):
            values = [self._value()]
            while self._next(r",|\)", "')'") == ",":
                values.append(self._value())
            return ["in", column, values]
        return [_COMPARISONS[self._next("|".join(_COMPARISONS), "a comparison")], column, self._value()]

    def _value(self) -> Any:
        _ = self._takes("date") or self._takes("timestamp")
        token = self._next(r"'.*'|-?[\d.]+(e[-+]?\d+)?|true|false", "a value")
        # A number stays text until its column's type is known, so that a long one keeps all its digits.
        return token[1:-1].replace("''", "'") if token[0] == "'" else _Bare(token.lower())


class _Bare(str):
    """A value without quotes."""


def _of_tuples(given: Any) -> Condition:
    """Parse filters in PyArrow's form: a list of tuples is joined by AND, and a list of such lists by OR."""
    if not isinstance(given, list | tuple) or not given:
        _refuse(f"has {given!r} where (column, operator, value) should be")
    if not isinstance(given[0], str):
        nested = isinstance(given[0], list | tuple) and given[0] and not isinstance(given[0][0], str)
        return ["or" if nested else "and", *map(_of_tuples, given)]
    column, operator, value = given if len(given) == 3 else _refuse(f"has {given!r}, which is not of three parts")
    if operator in ("in", "not in") and isinstance(value, list | tuple) and value:
        return [operator, column, list(value)]
    if operator not in _COMPARISONS or value is None:
        _refuse(f"cannot test {column!r} by {operator!r} against {value!r}")
    return [_COMPARISONS[operator], column, value]


def values_of(comparison: Condition) -> list[Any]:
    return list(comparison[2] if comparison[0] in ("in", "not in") else comparison[2:])


def loosened(condition: Condition, loosen: Callable[[Condition], Condition | None]) -> Condition | None:
    """Replace each comparison by `loosen` of it, which more rows may meet. None is a condition that all rows meet."""
    operator, *operands = condition
    if operator not in ("and", "or"):
        return loosen(condition)
    parts = [part for operand in operands if (part := loosened(operand, loosen))]
    if not parts or (operator == "or" and len(parts) < len(operands)):
        return None
    return [operator, *parts] if parts[1:] else parts[0]


def parse(given: Any, schema: pa.Schema) -> Condition:
    condition = _Sql(given).whole() if isinstance(given, str) else _of_tuples(given)
    for comparison in comparisons(condition):
        if (name := comparison[1]) not in schema.names:
            near = did_you_mean(name, schema.names)
            raise ConfigurationError(f"read_options['filter'] names {name!r}, which the table does not have.{near}")
        kind = schema.field(name).type
        for value in values_of(comparison):
            try:
                if kind == pa.string() and type(value) is not str:
                    raise ValueError("put it in quotes")
                typed(value, kind)
            except (ValueError, pa.ArrowException) as error:
                raise ConfigurationError(
                    f"read_options['filter'] compares {name!r}, which is {kind}, with {value}: {error}."
                ) from None
    return condition
