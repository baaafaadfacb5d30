"""From the user's RayCluster to the RayJob that holds it.

A RayCluster has no deadline, and a RayJob has one only while it starts or runs. So the cluster belongs to a RayJob
whose entrypoint sleeps. `InteractiveMode` would not do: without a job id KubeRay never checks the deadline, and with
the id of no real job it never forgets a status check that failed once, and ends the cluster for it.
"""

import copy
import math
import re
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.task import ClusterRef, TaskRef

GROUP, VERSION = "ray.io", "v1"
OWNER_LABEL = "rayxla/owner"
DIGEST_ANNOTATION = "rayxla/digest"
LIFETIME_JOB_ID = "rayxla-cluster-lifetime"

# KubeRay accepts names of up to 47 characters, and appends 6 for the RayCluster. From 51 characters on, it would
# shorten the name of the token's Secret.
_LONGEST_NAME = 44
_HASH_LENGTH = 12
# The entrypoint sleeps this much past the deadline, so that KubeRay reports the deadline as the reason for the end.
_SPARE_SECONDS = 600


def name_for(task: TaskRef) -> str:
    """The RayJob's name, which is the same for every try of a task instance."""
    words = re.sub(r"[^a-z0-9]+", "-", f"{task.dag_id}-{task.task_id}".lower()).lstrip("-0123456789")
    readable = words[: _LONGEST_NAME - _HASH_LENGTH - 1].rstrip("-") or "ray"
    return f"{readable}-{task.instance_digest[:_HASH_LENGTH]}"


def dig(document: Any, *keys: str) -> Any:
    """The value under the nested keys, or None."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def check(manifest: Json) -> None:
    """Check the parts of the user's manifest that Kubernetes cannot check, because it sees only the RayJob."""
    found = manifest.get("apiVersion"), manifest.get("kind")
    if found != (f"{GROUP}/{VERSION}", "RayCluster"):
        raise ConfigurationError(
            f"manifest must have apiVersion {GROUP}/{VERSION} and kind RayCluster, but has {found[0]} and {found[1]}."
        )
    if unknown := sorted(manifest.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}):
        raise ConfigurationError(f"manifest has {unknown[0]!r} at its top. It belongs under spec or metadata.")
    if not isinstance(dig(manifest, "spec", "headGroupSpec"), dict):
        raise ConfigurationError("manifest has no spec.headGroupSpec.")
    for field in ("suspend", "upgradeStrategy"):
        if dig(manifest, "spec", field):
            raise ConfigurationError(f"manifest sets spec.{field}, with which KubeRay would never start this cluster.")
    if dig(manifest, "spec", "headGroupSpec", "headService", "metadata", "name"):
        raise ConfigurationError(
            "manifest names the head's Service, which the clusters of two runs would then share. "
            "Remove spec.headGroupSpec.headService.metadata.name."
        )


def ray_job(manifest: Json, ref: ClusterRef, task: TaskRef, lifetime: float) -> Json:
    spec, seconds = copy.deepcopy(manifest["spec"]), math.ceil(lifetime)
    groups = spec.get("workerGroupSpecs")
    # KubeRay copies the RayJob's labels to the RayCluster, but not to its pods.
    for group in [spec["headGroupSpec"], *(groups if isinstance(groups, list) else [])]:
        if isinstance(template := dig(group, "template"), dict):
            template["metadata"] = _adding(template.get("metadata"), "labels", {OWNER_LABEL: ref.owner})
    given = {key: dig(manifest, "metadata", key) for key in ("labels", "annotations")}
    origin = {f"rayxla/{key}": str(getattr(task, key)) for key in ("dag_id", "run_id", "task_id", "map_index")}
    metadata = _adding(given, "labels", {OWNER_LABEL: ref.owner})
    metadata = _adding(metadata, "annotations", {**origin, DIGEST_ANNOTATION: digest([given, spec, seconds])})
    return {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": "RayJob",
        "metadata": {**metadata, "name": ref.name, "namespace": ref.namespace},
        "spec": {
            "submissionMode": "HTTPMode",
            "jobId": LIFETIME_JOB_ID,
            "entrypoint": f"sleep {seconds + _SPARE_SECONDS}",
            "activeDeadlineSeconds": seconds,
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": spec,
        },
    }


def _adding(metadata: Any, key: str, entries: dict[str, str]) -> Json:
    try:
        return {**(metadata or {}), key: {**(dig(metadata, key) or {}), **entries}}
    except TypeError:
        raise ConfigurationError(f"Each metadata in manifest, and its {key}, must be a mapping.") from None
