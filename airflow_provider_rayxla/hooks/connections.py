"""Looking a connection up."""

import time
from contextlib import suppress
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

_PAUSE_SECONDS = 0.25


def find_connection(conn_id: str) -> Any:
    """None if there is none. Airflow says the same when its database or a vault fails, so it is asked twice."""
    for pause in (0, _PAUSE_SECONDS):
        time.sleep(pause)
        with suppress(AirflowNotFoundException):
            return BaseHook.get_connection(conn_id)
    return None
