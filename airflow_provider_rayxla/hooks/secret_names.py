"""Airflow's rule for which names hold secrets, and its mask for the secrets that it knows."""

from typing import Any

from airflow.sdk import conf

# The SDK has no public name for the rule. This is the module that its deprecated one points to.
from airflow.sdk._shared.secrets_masker import DEFAULT_SENSITIVE_FIELDS, SecretsMasker, redact


def masked(value: Any) -> Any:
    return redact(value)


def is_secret_name(name: str) -> bool:
    """Asks a masker of its own, since `[core] hide_sensitive_var_conn_fields=False` switches Airflow's off."""
    added = (conf.get("core", "sensitive_var_conn_names", fallback="") or "").split(",")
    masker = SecretsMasker()
    masker.sensitive_variables_fields = [*DEFAULT_SENSITIVE_FIELDS, *filter(None, map(str.strip, added))]
    return bool(masker.should_hide_value_for_key(name))
