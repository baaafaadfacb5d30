"""The secrets that Airflow knows in this process: by their names, and by their values."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from airflow.sdk import conf

# The SDK has no public name for its masker or its list of sensitive names. Its deprecated public module points to this
# one.
from airflow.sdk._shared.secrets_masker import DEFAULT_SENSITIVE_FIELDS, SecretsMasker, _secrets_masker

from airflow_provider_rayxla.protocol.secret_names import in_words, names_a_secret, names_a_setting

if TYPE_CHECKING:
    from airflow_provider_rayxla.jobs.packaging.environment import Secrets

# Values that Airflow masks only because their Variable has a name such as `tokenizer_name`.
_settings: set[str] = set()


def _listed_names() -> list[str]:
    listed = (conf.get("core", "sensitive_var_conn_names", fallback="") or "").split(",")
    return list(filter(None, map(str.strip, listed)))


def is_secret_name(name: str) -> bool:
    """Whether the name is certainly that of a secret, by our own rules or by `[core] sensitive_var_conn_names`."""
    words, listed = in_words(name), [in_words(one) for one in _listed_names()]
    if names_a_secret(name) or words in listed:
        return True
    return not names_a_setting(name) and any(f"_{one}_" in f"_{words}_" for one in listed)


def may_be_secret_name(name: str) -> bool:
    """Airflow's broader rule, used for text that only people read. Names that are clearly settings are excepted."""
    # A masker of our own, since `[core] hide_sensitive_var_conn_fields=False` switches Airflow's off.
    masker = SecretsMasker()
    masker.sensitive_variables_fields = [*DEFAULT_SENSITIVE_FIELDS, *_listed_names()]
    return is_secret_name(name) or (bool(masker.should_hide_value_for_key(name)) and not names_a_setting(name))


def known_secrets() -> frozenset[str]:
    """What Airflow masks in this process's log: passwords of the connections and secret Variables that it has read."""
    # The masker keeps each value as an escaped regular expression.
    values = {re.sub(r"\\(.)", r"\1", pattern, flags=re.DOTALL) for pattern in list(_secrets_masker().patterns)}
    return frozenset(values - _settings)


def airflow_secrets() -> Secrets:
    from airflow_provider_rayxla.jobs.packaging.environment import Secrets

    return Secrets(is_secret_name, may_be_secret_name, known_secrets())


def note_rendering(template: str, rendered: object) -> None:
    """Remember that the value of a template such as `{{ var.value.tokenizer_name }}` is not a secret."""
    for expression in re.findall(r"\{\{(.*?)\}\}", template, flags=re.DOTALL):
        names = re.findall(r"\w+", expression)
        if "var" in names and any(map(names_a_setting, names)) and not any(map(may_be_secret_name, names)):
            _settings.add(str(rendered))
