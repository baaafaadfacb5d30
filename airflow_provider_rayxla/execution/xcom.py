"""Masks secrets in all that this package writes to Airflow's database: XCom, asset events and trigger events.

A process can mask only the secrets that it has seen. A task has seen them, because it renders its arguments both when
it starts and when it resumes. A trigger does not render them, so it learns the job's secrets from Ray's record of the
job.
"""

from typing import Any

from airflow_provider_rayxla.hooks.secret_names import known_secrets
from airflow_provider_rayxla.protocol.codec import Json, storable
from airflow_provider_rayxla.protocol.secrets import hide_in_message, hide_in_text, without_secrets_or_refused

# The keys under which the links of a task instance find their addresses.
URL_KEY = "rayxla_job_url"
MLFLOW_URL_KEY = "rayxla_mlflow_url"
# The keys of what went into a task, and of its dataset.
FACTS_KEY = "rayxla_facts"
DATA_KEY = "rayxla_data"


def masked_text(text: str) -> str:
    return hide_in_text(text, known_secrets())


def masked(value: Any, key: str = "message") -> Any:
    """Mask the secrets in a report for the UI. URIs and ids are not changed, nor is a string whose `key` names one."""
    (hidden,) = hide_in_message({key: value}, known_secrets()).values()
    return storable(hidden)


def push(context: Any, key: str, value: Any) -> None:
    """Mask a report and push it to the task's XCom. A plain string is treated as text for people."""
    context["ti"].xcom_push(key, masked(value))


def checked_result(result: Json) -> Json:
    """Check an operator's result for secrets. Text for people is masked, and a secret anywhere else is an error."""
    return without_secrets_or_refused(result, known_secrets())
