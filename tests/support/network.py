"""Hosts on one Linux machine: network namespaces on a switch of their own, with no route to anywhere else."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from airflow_provider_rayxla.local.isolation import LOOPBACK
from airflow_provider_rayxla.local.process import ServiceError
from tests.support.relay import End, Relay

# Reserved for tests between network devices, so no real network has these addresses.
_SUBNET = "198.18.0."
_SWITCH_ADDRESS = f"{_SUBNET}1"
_MOST_HOSTS = 250
_ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" "$4" && shift 4 && exec "$@"'


def _ip(*arguments: str) -> str:
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise ServiceError(f"`ip {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout


def can_make_hosts() -> bool:
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "unshare")))


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    namespace: str


class Network(ExitStack):
    """The machine's own interfaces and routes are left alone, so nothing can leave by them.

    The hosts find the servers at `shared`, URLs on the machine's loopback, under the same URLs and across the switch.
    """

    def __init__(self, folder: str | Path, *shared: str) -> None:
        super().__init__()
        self.folder = Path(folder).resolve()
        self._ports = [urlsplit(url).port or 80 for url in shared]
        self._switch = f"rx{secrets.token_hex(4)}"
        self._count = 0

    def __enter__(self) -> Self:
        if not can_make_hosts():
            raise ServiceError("Hosts in network namespaces need Linux, root and the `ip` command of iproute2.")
        self.folder.mkdir(parents=True, exist_ok=True)
        names = [f"{_SUBNET}{number + 1} host-{number}" for number in range(1, _MOST_HOSTS + 1)]
        (self.folder / "hosts").write_text("\n".join([f"{LOOPBACK} localhost", *names, ""]))
        try:
            self._add_namespace(self._switch)
            _ip("-n", self._switch, "link", "add", "name", "switch", "up", "type", "bridge")
            _ip("-n", self._switch, "address", "add", f"{_SWITCH_ADDRESS}/24", "dev", "switch")
            # A bridge would take the address of one of its ports, and lose it when that host is cut off.
            _ip("-n", self._switch, "link", "set", "dev", "switch", "address", "02:00:00:00:00:01")
            for port in self._ports:
                self._relay(End(_SWITCH_ADDRESS, port, self._switch), End(LOOPBACK, port))
        except BaseException:
            self.close()
            raise
        return self

    def _add_namespace(self, name: str) -> None:
        _ip("netns", "add", name)
        self.callback(_ip, "netns", "delete", name)
        _ip("-n", name, "link", "set", "dev", "lo", "up")

    def _relay(self, entry: End, target: End) -> None:
        self.callback(Relay(entry, target).close)

    def add_host(self) -> Host:
        self._count += 1
        host = Host(f"host-{self._count}", f"{_SUBNET}{self._count + 1}", f"{self._switch}-{self._count}")
        self._add_namespace(host.namespace)
        there = ("-n", host.namespace)
        _ip(*there, "link", "add", "name", "eth0", "type", "veth", "peer", "name", host.name, "netns", self._switch)
        _ip(*there, "address", "add", f"{host.address}/24", "dev", "eth0")
        _ip(*there, "link", "set", "dev", "eth0", "up")
        _ip("-n", self._switch, "link", "set", "dev", host.name, "master", "switch", "up")
        for port in self._ports:
            self._relay(End(LOOPBACK, port, host.namespace), End(_SWITCH_ADDRESS, port, host.namespace))
        return host

    def publish(self, host: Host, port: int) -> None:
        """Let the machine reach one of the host's ports, at the same port of its own loopback."""
        self._relay(End(LOOPBACK, port), End(host.address, port, self._switch))

    def on(self, host: Host, temporary: Path) -> list[str]:
        """The start of a command that runs on `host`. What it writes under `temporary`, no other host sees."""
        own = self.folder / host.name
        own.mkdir(exist_ok=True)
        enter = ["ip", "netns", "exec", host.namespace, "unshare", "--uts", "--mount", "sh", "-c", _ENTER, "sh"]
        return [*enter, host.name, str(self.folder / "hosts"), str(own), str(temporary)]

    def cut(self, host: Host) -> None:
        """Drop all of the host's packets. Nobody is told, as when a switch fails."""
        _ip("-n", self._switch, "link", "set", "dev", host.name, "nomaster")

    def heal(self, host: Host) -> None:
        _ip("-n", self._switch, "link", "set", "dev", host.name, "master", "switch")
