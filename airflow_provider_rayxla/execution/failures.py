"""Turning this package's errors into task failures, with or without Airflow's retries."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, AirflowTaskTimeout

from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.protocol.errors import DeadlineError, RayXLAError

ERROR_KEY = "rayxla_error"
_LONGEST = 8_000


def _record(context: Any, error: RayXLAError) -> None:
    # Mask before truncating, because a secret that was cut in two would not be recognized.
    message, traceback = xcom.masked_text(error.message), xcom.masked_text(error.traceback or "")
    shown = {"message": message[:_LONGEST], "traceback": traceback[-_LONGEST:]}
    with suppress(Exception):
        xcom.push(context, ERROR_KEY, {**error.to_json(), **shown})


@contextmanager
def as_task_failure(context: Any, final: type[RayXLAError] | tuple[()] = ()) -> Iterator[None]:
    """Record any error in XCom for the UI. One that is not retryable, or is of the type `final`, skips the retries."""
    try:
        yield
    except AirflowTaskTimeout:
        _record(context, DeadlineError("The task ran past its execution_timeout."))
        raise
    except RayXLAError as error:
        _record(context, error)
        kind = type(error)
        if not error.retryable or isinstance(error, final):
            kind = type(kind.__name__, (kind, AirflowFailException), {"__module__": kind.__module__})
        raise kind(error.message, rank=error.rank, traceback=error.traceback) from None
    except AirflowSkipException:
        raise
    except Exception as error:
        # The error comes from another library. Its text is not recorded, as it may quote a secret that Airflow cannot
        # mask.
        _record(context, RayXLAError(f"The task raised {type(error).__name__} on Airflow's side. The log has more."))
        raise
