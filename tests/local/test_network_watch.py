"""The demo's test is only as good as its watch."""

import subprocess
import sys

import pytest

from tests.support.network_watch import Contact, can_trace, read_contacts, traced

TALKS_TO_ITSELF = """
import os, socket
if os.fork():
    os.wait()
else:
    server = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(server.getsockname())
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    udp.sendto(b"one", udp.getsockname())
    udp.sendmsg([b"two"], [], 0, udp.getsockname())
"""

# Lines in the form that strace writes, with addresses that are reserved for documentation.
TRACE = """
1<a> connect(3, {sa_family=AF_INET, sin_port=htons(80), sin_addr=inet_addr("203.0.113.1")}, 16 <unfinished ...>
2<b> connect(3, {sa_family=AF_INET, sin_port=htons(53), sin_addr=inet_addr("127.0.0.53")}, 16) = 0
3<c> bind(3, {sa_family=AF_INET6, sin6_port=htons(80), inet_pton(AF_INET6, "::", &sin6_addr)}, 28) = 0
3<c> listen(3, 128) = 0
4<d> bind(3, {sa_family=AF_INET, sin_port=htons(0), sin_addr=inet_addr("0.0.0.0")}, 16) = 0
5<e> connect(3, {sa_family=AF_INET6, sin6_port=htons(80), inet_pton(AF_INET6, "::ffff:127.0.0.1", &sin6_addr)}, 28) = 0
"""


def test_every_kind_of_call_is_seen_in_a_descendant(tmp_path):
    if not can_trace(tmp_path):
        pytest.skip("strace is missing, or may not trace here")

    subprocess.run(traced([sys.executable, "-c", TALKS_TO_ITSELF], tmp_path / "trace"), check=True, capture_output=True)

    assert {contact.call for contact in read_contacts(tmp_path / "trace")} == {"listen", "connect", "sendto", "sendmsg"}


def test_other_hosts_dns_and_listening_on_every_address_are_not_local(tmp_path):
    (tmp_path / "trace").write_text(TRACE)

    assert {contact for contact in read_contacts(tmp_path / "trace") if not contact.is_local} == {
        Contact("a", "connect", "203.0.113.1", 80),
        Contact("b", "connect", "127.0.0.53", 53),
        Contact("c", "listen", "::", 80),
    }
