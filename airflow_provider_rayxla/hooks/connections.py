"""Looking a connection up."""

import time
from contextlib import suppress
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

_PAUSE_SECONDS = 0.25

KUBERNETES_CONN_ID = "kubernetes_default"


def find_connection(conn_id: str) -> Any:
    """Return the connection, or None if it does not exist.

    Airflow also reports "not found" when its database or a secrets backend fails, so it is asked twice.
    """
    for pause in (0, _PAUSE_SECONDS):
        time.sleep(pause)
        with suppress(AirflowNotFoundException):
            return BaseHook.get_connection(conn_id)
    return None


def as_verify(value: Any) -> bool | str:
    """A connection's `verify`: whether to check certificates, or the path of a CA file."""
    if value is None or isinstance(value, bool):
        return value is not False
    return {"": True, "true": True, "false": False}.get(str(value).strip().lower(), str(value))
