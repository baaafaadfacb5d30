"""What keeps the local services on loopback, and apart from the user's own accounts and clusters."""

import os
import random
import socket
import sys
from pathlib import Path
from typing import Any

import httpx

LOOPBACK = "127.0.0.1"

# Each of these switches off a default that reaches beyond the machine.
GUARDS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    # With usage stats off, Ray still posts one report to say so. An invalid URL makes that fail before any DNS look-up.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    # Despite its name, this makes Ray use loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TPU_SKIP_MDS_QUERY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}

TRACKING_PREFIXES = ("MLFLOW_", "DATABRICKS_", "WANDB_")
_FOREIGN_PREFIXES = (
    *TRACKING_PREFIXES,
    *("AIRFLOW", "_AIRFLOW", "RAY_", "OTEL_", "KUBERNETES_"),
    *("AWS_", "BOTO_", "FSSPEC_", "S3_", "MOTO_", "WEED_", "GOOGLE_", "GCE_", "CLOUDSDK_", "STORAGE_EMULATOR_"),
    *("TPU_", "PJRT_", "XLA_", "NEURON_"),
    *("PYTHONPATH", "PYTEST_"),
)

# Below the range that the system hands out, so that no outgoing connection takes a port before its server binds it.
_PORTS = range(20_000, 32_000)
_ports_given: set[int] = set()


def is_foreign(variable: str) -> bool:
    """Whether an environment variable could point a local service at the user's own set-up."""
    return variable.startswith(_FOREIGN_PREFIXES) or variable.lower().endswith("_proxy")


def isolated_env(folder: Path, python: str | Path = sys.executable) -> dict[str, str]:
    """The environment of a service: its own home under `folder`, the guards, and `python` first on the path."""
    home = folder / "home"
    home.mkdir(parents=True, exist_ok=True)
    return {
        **{name: value for name, value in os.environ.items() if not is_foreign(name)},
        **GUARDS,
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONUNBUFFERED": "1",
        # Without it, Python on macOS takes a proxy from the system's settings.
        "no_proxy": "*",
    }


def free_port() -> int:
    """A loopback port that nothing uses, and that this process has not been given before."""
    # Not the global generator: two processes that seeded it alike would pick the same ports.
    for port in random.SystemRandom().sample(_PORTS, 1000):
        if port not in _ports_given and _can_bind(port):
            _ports_given.add(port)
            return port
    raise OSError(f"Found no free port from {_PORTS.start} to {_PORTS.stop} on {LOOPBACK}.")


def _can_bind(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def hostname() -> str:
    """Airflow's `hostname_callable`. The default one asks DNS for the machine's name."""
    return LOOPBACK


def http_client(url: str) -> httpx.Client:
    """A client for a local service that ignores proxies, and keeps no connection that a restart would break."""
    return httpx.Client(base_url=url, trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


def try_get(client: httpx.Client, path: str) -> Any:
    """The JSON at `path`, or None while the server cannot give it."""
    try:
        return client.get(path).raise_for_status().json()
    except httpx.HTTPError:
        return None
