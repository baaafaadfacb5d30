"""Looking a connection up."""

import time
from contextlib import suppress
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

_PAUSE_SECONDS = 0.25


def find_connection(conn_id: str) -> Any:
    """Return the connection, or None if it does not exist.

    Airflow also reports "not found" when its database or a secrets backend fails, so it is asked twice.
    """
    for pause in (0, _PAUSE_SECONDS):
        time.sleep(pause)
        with suppress(AirflowNotFoundException):
            return BaseHook.get_connection(conn_id)
    return None
