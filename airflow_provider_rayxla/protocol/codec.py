"""Messages as JSON and back."""

from __future__ import annotations

import hashlib
import json
from typing import Any

Json = dict[str, Any]


def digest(value: object) -> str:
    """A name for a JSON value that depends on its content alone."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]
