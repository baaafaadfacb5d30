"""Every address that a command and its descendants reach or listen on, from a trace of their system calls."""

import ipaddress
import re
import shutil
import subprocess
from dataclasses import dataclass

_CALL = re.compile(r"(?P<thread>\d+)<(?P<name>.*?)> +(?:<\.\.\. )?(?P<call>\w+)(?:\((?P<socket>\d+),| resumed>)")
_ADDRESS = re.compile(r'sin6?_port=htons\((?P<port>\d+)\),[^}]*?"(?P<host>[^"]+)"')
_DNS_PORTS = {53, 853, 5353}


@dataclass(frozen=True)
class Contact:
    process: str
    call: str
    host: str
    port: int

    @property
    def is_local(self):
        # A resolver on loopback passes the question on.
        return _is_loopback(self.host) and self.port not in _DNS_PORTS


def traced(command, trace):
    """`command`, changed to write its trace to the file `trace`. It keeps the id of the process that is started."""
    calls = "connect,sendto,sendmsg,sendmmsg,bind,listen"
    options = ["--daemonize=pgroup", "-f", "--seccomp-bpf", "-qq", "--decode-pids=comm", "-s0", "--signal=none"]
    return ["strace", *options, f"--trace={calls}", "--abbrev=none", f"--output={trace}", *command]


def can_trace(folder):
    if not shutil.which("strace"):
        return False
    probe = subprocess.run(traced(["true"], folder / "probe.trace"), capture_output=True)
    return probe.returncode == 0 and not probe.stderr


def read_contacts(trace):
    """The internet addresses in a trace. A bound one counts once it is listened on: binding alone finds a free port."""
    contacts, bound = set(), {}
    with trace.open(errors="replace") as lines:
        for line in lines:
            if not (call := _CALL.match(line)):
                continue
            addresses = [(found["host"], int(found["port"])) for found in _ADDRESS.finditer(line)]
            if call["call"] == "bind":
                bound[call["thread"], call["socket"]] = addresses
                continue
            if call["call"] == "listen":
                addresses = bound.pop((call["thread"], call["socket"]), [])
            contacts.update(Contact(call["name"], call["call"], host, port) for host, port in addresses)
    return contacts


def _is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
