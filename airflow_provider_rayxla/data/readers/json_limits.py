"""Refusing JSON that is not a table, because its keys are data or it is nested too deeply.

Parsing such a file would take hours or crash the process, so this check comes first.
"""

import re

import numpy as np

from airflow_provider_rayxla.data.refusals import Refusal, shown

MOST_LEVELS = 50
MANY_KEYS = 1000
_STRING = re.compile(rb'("(?:[^"\\\n]++|\\.)*+"(?:\s*:)?)')
_WAY_OUT = "With one record on each line, pass format='text' and parse the lines in the transform."


def too_deep() -> Refusal:
    return Refusal(f"its values are nested more than {MOST_LEVELS} levels deep. {_WAY_OUT}")


class Limits:
    def __init__(self) -> None:
        self._keys: set[bytes] = set()

    def check(self, data: bytes, records: int) -> None:
        """Check the next block of the file. `data` holds whole records, and `records` is their number."""
        pieces = _STRING.split(data)
        marks = np.frombuffer(b"".join(pieces[::2]), np.uint8)
        steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
        if steps[steps != 0].cumsum(dtype=np.int64).max(initial=0) > MOST_LEVELS:
            raise too_deep()
        keys = [string for string in pieces[1::2] if string.endswith(b":")]
        self._keys.update(keys)
        if keys and len(self._keys) > max(MANY_KEYS, 100 * len(keys) / max(records, 1)):
            example = shown(keys[-1].rstrip(b": ").strip(b'"').decode())
            raise Refusal(
                f"it has over {MANY_KEYS:,} different keys, such as {example}, and a record has less than a hundredth "
                f"of them. Each would be a column. {_WAY_OUT}"
            )
