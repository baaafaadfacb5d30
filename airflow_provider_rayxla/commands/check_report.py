"""The report of `rayxla check`, made to be pasted into a bug report."""

import json
import platform
from dataclasses import dataclass, field
from urllib.parse import quote

from airflow_provider_rayxla import __version__
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.base import Device
from airflow_provider_rayxla.devices.versions import TESTED, installed, untested
from airflow_provider_rayxla.protocol.check import STEPS, Findings, Node
from airflow_provider_rayxla.protocol.errors import RayXLAError, name_some
from airflow_provider_rayxla.protocol.secrets import HIDDEN, hide_in_text
from airflow_provider_rayxla.protocol.shape import Shape

# Shorter secrets are not hidden, because they would also match unrelated text.
_SHORTEST_SECRET = 6


def _describe_versions(node: Node, device: Device, needed: tuple[str, ...]) -> str:
    notes = {name: f" (tested: {TESTED[name]})" for name in untested(device, node.versions)}
    shown = {name: version for name, version in node.versions.items() if version or name in needed}
    return ", ".join(f"{name} {version or 'MISSING'}{notes.get(name, '')}" for name, version in shown.items())


@dataclass
class Report:
    """Filled in as the check goes. `error` belongs to the first step that has not passed."""

    settings: dict[str, str] = field(default_factory=dict)
    shape: Shape | None = None
    findings: Findings = field(default_factory=Findings)
    error: RayXLAError | None = None
    still_running: str | None = None
    secrets: list[str] = field(default_factory=list, repr=False)

    @property
    def passed(self) -> bool:
        return self.error is None and all(step in self.findings.passed for step in STEPS)

    def without_secrets(self, text: str) -> str:
        values = [value for value in map(str.strip, self.secrets) if len(value) >= _SHORTEST_SECRET]
        forms = {form for value in values for form in (value, repr(value)[1:-1], quote(value, safe=""))}
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, HIDDEN)
        return hide_in_text(text)

    def __str__(self) -> str:
        here = installed(["apache-airflow"])
        lines = [
            "```text",
            f"rayxla check, airflow-provider-rayxla {__version__}",
            f"Client: {platform.system()}, python {here['python']}, apache-airflow {here['apache-airflow']}",
            *self._workers(),
            *(f"{name}: {value}" for name, value in self.settings.items()),
            *self._nodes(),
            "",
            *(f"{step:<10} {self._outcome(step)}" for step in STEPS),
            *([f"\n{type(self.error).__name__}: {self.error}"] if self.error else []),
            "```",
            self._verdict(),
        ]
        return self.without_secrets("\n".join(lines))

    def _workers(self) -> list[str]:
        if (shape := self.shape) is None:
            return []
        devices = f" of {shape.devices_per_worker} device(s)" if shape.devices_per_worker else ""
        scaling = f", scaling_kwargs {json.dumps(shape.scaling_kwargs)}" if shape.scaling_kwargs else ""
        return [f"Workers: {shape.num_workers} {shape.device} worker(s){devices}, {shape.strategy}{scaling}"]

    def _nodes(self) -> list[str]:
        head, nodes = self.findings.head, sorted(self.findings.nodes.values(), key=lambda node: node.ranks)
        if self.shape is None or head is None:
            return []
        device = get_device(self.shape.device)
        lines = [f"Head {head.host}: {head.resources}", f"  versions: {_describe_versions(head, device, ())}"]
        earlier = None
        for node in nodes:
            versions = _describe_versions(node, device, device.packages)
            lines += [
                f"Node {node.host}: {node.resources}; rank {name_some(node.ranks)}",
                f"  versions: {'as above' if versions == earlier else versions}",
                f"  store: {node.store or 'not tried'}",
            ]
            earlier = versions
        return lines

    def _outcome(self, step: str) -> str:
        passed = self.findings.passed
        if step in passed:
            return f"ok       {passed[step]}"
        if step == STEPS[-1]:
            return f"FAILED   {self.still_running}" if self.still_running else "not run"
        first = next(other for other in STEPS if other not in passed)
        return "FAILED" if self.error and step == first else "not run"

    def _verdict(self) -> str:
        if self.passed:
            return "PASS"
        if self.error is None:
            return f"FAIL: {self.still_running or 'The check did not finish.'}"
        return f"FAIL: {type(self.error).__name__}: {str(self.error).splitlines()[0]}"
