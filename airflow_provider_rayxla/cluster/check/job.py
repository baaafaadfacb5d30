"""The driver of a check: it writes a small dataset, and keeps what the workers find in the store."""

from dataclasses import replace
from functools import partial

import ray

from airflow_provider_rayxla.cluster.check import training
from airflow_provider_rayxla.cluster.runtime.driver import Driver, say
from airflow_provider_rayxla.cluster.runtime.node import this_node
from airflow_provider_rayxla.cluster.runtime.workers import Work, Workers
from airflow_provider_rayxla.protocol.check import CheckSpec, Findings, Node
from airflow_provider_rayxla.protocol.codec import from_json, to_json
from airflow_provider_rayxla.protocol.shape import describe_resources


def _with_resources(node: Node) -> Node:
    resources: dict[str, float] = next((known["Resources"] for known in ray.nodes() if known["NodeID"] == node.id), {})
    return replace(node, resources=describe_resources(resources))


class _CheckedWorkers(Workers):
    def __init__(self, driver: Driver, spec: CheckSpec) -> None:
        self.uri = spec.findings_uri
        self.findings = from_json(Findings, driver.store.read(self.uri, "findings") or {})
        self.nodes: dict[str, Node] = {}
        self.findings.head = _with_resources(this_node())
        driver.store.write(self.uri, "findings", to_json(self.findings))
        super().__init__(driver, spec.shape, max_failures=0)

    def _save(self) -> None:
        self.driver.store.write(self.uri, "findings", to_json(self.findings))

    def _on_started(self, rank: int, node: Node | None) -> None:
        super()._on_started(rank, node)  # type: ignore[arg-type,unused-ignore]
        # Known from here on, even if the device then fails to start.
        if node:
            self._on_node(rank, node)

    def _on_node(self, rank: int, node: Node) -> None:
        known = self.nodes.get(node.id) or _with_resources(node)
        now = replace(known, ranks=sorted({*known.ranks, rank}), store=node.store or known.store)
        if now != known:
            self.nodes[node.id] = now
            self.findings.nodes = self.nodes
            self.driver.warn_if_untested(node.versions)
            self._save()

    def _on_passed(self, rank: int, outcome: tuple[str, str]) -> None:
        step, self.findings.passed[step] = outcome
        self._save()
        say(f"{step}: ok")


def _import_work() -> Work:
    from airflow_provider_rayxla.cluster.check.worker import work

    return work


def run(driver: Driver) -> None:
    spec = from_json(CheckSpec, driver.spec.params)
    workers = _CheckedWorkers(driver, spec)
    workers.run(_import_work, partial(training.prepare, driver.store.storage, driver.spec, spec))
