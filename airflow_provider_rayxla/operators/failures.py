"""How this package's errors meet Airflow's retries."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_rayxla.errors import RayXLAError

ERROR_KEY = "rayxla_error"
_LONGEST = 8_000


@contextmanager
def as_task_failure(context: Any, final: type[RayXLAError] | tuple[()] = ()) -> Iterator[None]:
    """Record an error for the UI, and make one that a retry cannot mend, or a `final` one, skip the retries."""
    try:
        yield
    except RayXLAError as error:
        shown = {"message": error.message[:_LONGEST], "traceback": (error.traceback or "")[-_LONGEST:]}
        with suppress(Exception):
            context["ti"].xcom_push(ERROR_KEY, {**error.to_json(), **shown})
        kind = type(error)
        if not error.retryable or isinstance(error, final):
            kind = type(kind.__name__, (kind, AirflowFailException), {"__module__": kind.__module__})
        raise kind(error.message, rank=error.rank, traceback=error.traceback) from None
