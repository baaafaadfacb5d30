"""The workers and resources that a job asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_provider_rayxla.protocol.codec import Json


def describe_resources(resources: Mapping[str, float]) -> str:
    """Format Ray resources for a message, without Ray's internal entries."""
    shown = {
        name: f"{amount / 1e9:.1f} GB" if name == "memory" else f"{amount:g}"
        for name, amount in sorted(resources.items())
        if amount and not name.startswith(("node:", "bundle_", "object_store")) and "_group_" not in name
    }
    return ", ".join(f"{amount} {name}" for name, amount in shown.items()) or "nothing"


@dataclass(frozen=True)
class Shape:
    """The workers that a job asks for."""

    device: str
    num_workers: int = 1
    # With None, the kind of device decides the number.
    devices_per_worker: int | None = None
    strategy: str = "ddp"
    resources_per_worker: dict[str, float] = field(default_factory=dict)
    scaling_kwargs: Json = field(default_factory=dict)
