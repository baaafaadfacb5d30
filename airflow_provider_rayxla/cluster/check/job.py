"""Look at every node, then train a small model on the workers that were asked for."""

import secrets

import ray

from airflow_provider_rayxla.cluster.runtime.driver import Driver, say
from airflow_provider_rayxla.cluster.runtime.workers import Workers
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.versions import installed
from airflow_provider_rayxla.protocol.check import CheckResult, CheckSpec
from airflow_provider_rayxla.protocol.codec import Json, from_json
from airflow_provider_rayxla.protocol.errors import RayXLAError, StoreAccessError, name_some
from airflow_provider_rayxla.protocol.shape import describe_resources
from airflow_provider_rayxla.store.backends.storage import Storage


def _inspect(packages: tuple[str, ...], probe_uri: str) -> Json:
    storage, problem = Storage(), None
    try:
        storage.write(probe_uri, b"probe")
        if storage.read(probe_uri) != b"probe" or storage.create(probe_uri, b"other"):
            problem = "the server does not return what was written, or ignores conditional writes"
    except RayXLAError as error:
        problem = error.message
    return {"versions": installed((*packages, "boto3", "pyarrow", "pandas")), "problem": problem}


def run(driver: Driver) -> CheckResult:
    shape = from_json(CheckSpec, driver.spec.params).shape
    workers = Workers(driver, shape, max_failures=0)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    probes = [driver.store.uri("jobs", driver.spec.job_id, f"probe-{secrets.token_hex(4)}") for _ in nodes]
    inspect = ray.remote(_inspect)
    reports = ray.get(
        [
            inspect.options(num_cpus=0, label_selector={"ray.io/node-id": node["NodeID"]}).remote(
                get_device(shape.device).packages, probe
            )
            for node, probe in zip(nodes, probes, strict=True)
        ]
    )
    failed = []
    for node, probe, report in zip(nodes, probes, reports, strict=True):
        # A directory that is not mounted can be written on every node, but not seen from another.
        problem = report["problem"] or (None if driver.store.storage.stat(probe) else "it is not shared with the head")
        versions = ", ".join(f"{name} {version or 'MISSING'}" for name, version in report["versions"].items())
        say(f"Node {node['NodeManagerAddress']}: {describe_resources(node['Resources'])}")
        say(f"  versions: {versions}")
        say(f"  store: {f'FAILED, {problem}' if problem else 'can be written and read'}")
        failed += [node["NodeManagerAddress"]] if problem else []
    driver.store.storage.delete(probes)
    if failed:
        raise StoreAccessError(f"The store {driver.store.root} cannot be used from {name_some(failed)}.")
    result: CheckResult = workers.run(f"{__package__}.worker", lambda: shape)
    return result
