"""The one way from this package into Airflow's database: XCom, asset events and the events of triggers.

A process masks only the secrets that it has come across. A task, resumed or not, has rendered its arguments. A trigger
has not, and learns the job's secrets from Ray's record of the job.
"""

from typing import Any

from airflow_provider_rayxla.hooks.secret_names import known_secrets
from airflow_provider_rayxla.protocol.codec import Json, storable
from airflow_provider_rayxla.protocol.secrets import hide_in_message, hide_in_text, without_secrets_or_refused


def masked_text(text: str) -> str:
    return hide_in_text(text, known_secrets())


def masked(value: Any, key: str = "message") -> Any:
    """A report for people and the UI. Its URIs and ids stay whole, and so does a bare text whose `key` names one."""
    (hidden,) = hide_in_message({key: value}, known_secrets()).values()
    return storable(hidden)


def push(context: Any, key: str, value: Any) -> None:
    """Put a report into the task's XCom. A bare text is taken for prose."""
    context["ti"].xcom_push(key, masked(value))


def checked_result(result: Json) -> Json:
    """One of our results, for later tasks: its prose is masked, and nothing else in it is changed."""
    return without_secrets_or_refused(result, known_secrets())
