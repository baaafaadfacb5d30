"""Making Airflow know a secret for the length of one test."""

import pytest
from airflow.sdk._shared.secrets_masker import _secrets_masker

from airflow_provider_rayxla.hooks import secret_names


@pytest.fixture
def masker(monkeypatch):
    """Airflow's own masker, empty as in a new process. `add_mask` is what reading a connection calls."""
    found = _secrets_masker()
    monkeypatch.setattr(found, "patterns", set())
    monkeypatch.setattr(found, "replacer", None)
    monkeypatch.setattr(secret_names, "_settings", set())
    return found
