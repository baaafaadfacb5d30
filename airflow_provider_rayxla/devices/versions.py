"""Whether the packages on the nodes can train together. Read from metadata, so nothing slow is imported."""

import platform
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata

from airflow_provider_rayxla.devices.base import Device
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some

Versions = Mapping[str, str | None]

# The versions whose private names, which `upstream/private_names.py` lists, have been tested.
TESTED = {"lightning": "2.6.6", "ray": "2.61.0", "torch": "2.9.1", "torch-xla": "2.9.0", "torchmetrics": "1.9.0"}
# The devices without XLA are not held to the release that torch-xla is built for.
NEWEST_TORCH = "2.14.1"


def installed(packages: Iterable[str]) -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("ray", *packages):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def imported() -> dict[str, str | None]:
    """The versions of the packages that this process has imported, where they have a `__version__`."""
    names = [name for name in list(sys.modules) if name.isidentifier() and name not in sys.stdlib_module_names]
    found = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__version__") for name in names}
    said = {name.replace("_", "-"): str(version)[:40] for name, version in found.items() if isinstance(version, str)}
    return {"python": platform.python_version(), **dict(sorted(said.items()))}


def untested(device: Device, versions: Versions) -> dict[str, str]:
    """Those of `versions` that `device` uses, and whose private names may differ from the tested ones."""
    used = {name: versions.get(name) for name in TESTED if name in ("ray", *device.packages)}
    tested = {*TESTED.items(), *([] if device.xla else [("torch", NEWEST_TORCH)])}
    return {name: found for name, found in used.items() if found and (name, found.partition("+")[0]) not in tested}


def describe_untested(versions: Mapping[str, str]) -> str:
    found = ", ".join(f"{name} {version}" for name, version in versions.items())
    pins = " ".join(f"{name}=={TESTED[name]}" for name in versions)
    return (
        f"airflow-provider-rayxla uses private names of {found}, and has not been tested with that. "
        f"Run `rayxla check`, or install {pins}."
    )


def _series(version: str) -> list[str]:
    return version.split(".")[:2]


def check_versions(device: Device, nodes: Mapping[str, Versions]) -> None:
    """Refuse a missing package, a torch-xla built for another torch, and nodes that differ. `nodes` is by host."""
    for package in device.packages:
        hosts: dict[str | None, list[str]] = {}
        for host, versions in nodes.items():
            version = versions.get(package)
            hosts.setdefault(version and version.partition("+")[0], []).append(host)
        if None in hosts:
            raise ConfigurationError(
                f"device={device.name!r} needs the package {package}, which is missing on {name_some(hosts[None])}. "
                "Install it on the nodes, or name it in runtime_env['pip']."
            )
        if len(hosts) > 1:
            found = "; ".join(f"{version} on {name_some(names)}" for version, names in hosts.items())
            raise ConfigurationError(f"The nodes have different versions of {package}: {found}. Use one image.")
    if not device.xla:
        return
    for host, versions in nodes.items():
        torch, xla = versions["torch"], versions["torch-xla"]
        if torch and xla and _series(torch) != _series(xla):
            raise ConfigurationError(
                f"torch {torch} and torch-xla {xla} on {host} do not match. Install torch=={'.'.join(_series(xla))}.*"
            )
