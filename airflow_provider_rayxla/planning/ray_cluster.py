"""Reading the arguments that describe a RayCluster to create, and those that refer to an existing one."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from airflow_provider_rayxla.jobs.address import dashboard_url
from airflow_provider_rayxla.kuberay import manifest
from airflow_provider_rayxla.planning.arguments import as_dict, as_text, literal
from airflow_provider_rayxla.protocol.codec import Json, from_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.task import ClusterRef

_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def as_manifest(name: str, value: Any, base: Path, render: Callable[[str], Any]) -> Json:
    """Read a RayCluster manifest from a dict, or from a YAML file relative to `base` that is rendered as a template."""
    value = literal(value)
    if isinstance(value, str | os.PathLike):
        path = base / value
        try:
            text = render(path.read_text(encoding="utf-8"))
            documents = [one for one in yaml.safe_load_all(text) if one] if isinstance(text, str) else [text]
        except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
            raise ConfigurationError(f"{name} must be a dict or a YAML file, and cannot be read: {error}") from None
        if len(documents) != 1:
            raise ConfigurationError(
                f"{path.name} has {len(documents)} documents, but must have one, the RayCluster. "
                "Apply what it depends on beforehand."
            )
        value = documents[0]
    found = as_dict(name, value)
    manifest.check(found)
    return found


def as_namespace(name: str, value: Any) -> str:
    if not _NAMESPACE.fullmatch(text := as_text(name, value)):
        raise ConfigurationError(f"{name} is {text!r}, which Kubernetes does not take for a namespace's name.")
    return text


def as_url_pattern(name: str, value: Any) -> str:
    pattern = as_text(name, value)
    try:
        dashboard_url(pattern.format(name="name", namespace="namespace"))
    except (LookupError, ValueError, AttributeError):
        raise ConfigurationError(f"{name} is {pattern!r}, but may hold only {{name}} and {{namespace}}.") from None
    return pattern


def as_cluster(name: str, value: Any, *, ready: bool = True) -> ClusterRef:
    try:
        ref = from_json(ClusterRef, as_dict(name, value))
    except (TypeError, ConfigurationError):
        raise ConfigurationError(
            f"{name} is {repr(value)[:200]}, but must be the result of a RayClusterCreateOperator, as in "
            f"{name}=create.output. Did that task run?"
        ) from None
    if ready and not ref.dashboard_url:
        raise ConfigurationError(f"Cluster {ref} never came up. Clear the task that creates it.")
    return ref
