"""Making names, values and batches fit MLflow's limits, which are in its `utils/validation.py`."""

import re
from collections.abc import Iterator, Mapping, Sequence

from airflow_provider_rayxla.protocol.codec import Json, digest, storable
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.tracking import Point

_LONGEST_KEY, _LONGEST_VALUE = 250, 6000
# A request may have 1 MB. In JSON one character can take 6 bytes.
_METRICS_AT_ONCE, _TEXTS_AT_ONCE = 500, 25


def key_for(name: str) -> str:
    """A name that MLflow would refuse gets a checksum too, so that `f1@5` and `f1#5` stay two."""
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    key = "/".join(re.sub(r"^\.\.+|^\.?$", "_", part) for part in parts)
    return key if key == name and len(key) <= _LONGEST_KEY else f"{key[: _LONGEST_KEY - 5]}-{digest(name)[:4]}"


def fitting(texts: Mapping[str, object]) -> dict[str, str]:
    """Parameters or tags as MLflow can hold them."""
    return {key_for(name): storable(str(value))[:_LONGEST_VALUE] for name, value in texts.items() if value is not None}


def as_pairs(texts: Mapping[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in texts.items()]


def batches(metrics: Sequence[Point], params: Mapping[str, str], tags: Mapping[str, str]) -> Iterator[Json]:
    """The bodies of `runs/log-batch`. Tags come last, since one of them says how far the metrics were sent."""
    for kind, entries, most in (
        ("metrics", list(map(vars, metrics)), _METRICS_AT_ONCE),
        ("params", as_pairs(params), _TEXTS_AT_ONCE),
        ("tags", as_pairs(tags), _TEXTS_AT_ONCE),
    ):
        yield from ({kind: entries[start : start + most]} for start in range(0, len(entries), most))


def check_alias(name: str) -> None:
    if "." in name or len(name) > 255 or re.fullmatch(r"(?i)latest|v\d+", name):
        raise ConfigurationError(
            f"alias is {name!r}, which MLflow does not allow: it may have no dot, and be neither 'latest' nor like "
            "'v1'. Choose another, or give this task mlflow_conn_id=None."
        )
