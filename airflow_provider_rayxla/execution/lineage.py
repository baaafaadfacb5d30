"""What a task read and wrote, as OpenLineage's datasets. Only that provider's listener comes here."""

from collections.abc import Iterable
from typing import Any

_MOST_DATASETS = 50


def few(places: Iterable[str]) -> list[str]:
    """Each once. A long list of files gives way to their folders."""
    found = list(dict.fromkeys(places))
    while len(found) > _MOST_DATASETS:
        deepest = max(place.count("/") for place in found)
        if deepest <= 2:
            return found[:_MOST_DATASETS]
        found = list(dict.fromkeys(one.rpartition("/")[0] if one.count("/") == deepest else one for one in found))
    return found


def dataset_name(place: str) -> tuple[str, str]:
    """The namespace and the name. For buckets and files they are those that other providers give the same objects."""
    scheme, remote, rest = place.partition("://")
    if remote:
        host, _, path = rest.partition("/")
        return f"{scheme}://{host}", path.rstrip("/") or "/"
    if place.startswith("/"):
        return "file", place.rstrip("/") or "/"
    # An alias, named after its asset.
    return "rayxla://models", place.replace("@", "/")


def operator_lineage(operator: Any, task_instance: Any, reads: Iterable[str], writes: Iterable[str]) -> Any:
    from airflow.providers.openlineage.extractors import ExtractorManager, OperatorLineage
    from openlineage.client.event_v2 import Dataset

    inputs, outputs = ([Dataset(*dataset_name(place)) for place in dict.fromkeys(some)] for some in (reads, writes))
    lineage: Any = OperatorLineage(inputs=inputs, outputs=outputs)
    # The provider adds a task's own inlets and outlets only if its operator names nothing.
    if inputs or outputs:
        ExtractorManager().extract_inlets_and_outlets(lineage, operator, task_instance)
    return lineage
