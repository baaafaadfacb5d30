"""What a task read and wrote, as OpenLineage datasets. Only the OpenLineage provider's listener needs them."""

from collections.abc import Iterable
from typing import Any

_MOST_DATASETS = 50


def few(places: Iterable[str]) -> list[str]:
    """Remove duplicates, and shorten a long list by replacing files with their folders."""
    found = list(dict.fromkeys(places))
    while len(found) > _MOST_DATASETS:
        deepest = max(place.count("/") for place in found)
        if deepest <= 2:
            return found[:_MOST_DATASETS]
        found = list(dict.fromkeys(one.rpartition("/")[0] if one.count("/") == deepest else one for one in found))
    return found


def dataset_name(place: str) -> tuple[str, str]:
    """The OpenLineage namespace and name. For buckets and files, they match what other providers report."""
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
    # OpenLineage adds a task's inlets and outlets only if the operator reports no datasets. Otherwise we must add them.
    if inputs or outputs:
        ExtractorManager().extract_inlets_and_outlets(lineage, operator, task_instance)
    return lineage
