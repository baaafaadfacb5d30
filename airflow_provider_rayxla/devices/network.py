"""Which network interface a node's traffic should use."""

import socket
import struct
import sys
from contextlib import suppress

# Linux's request for an interface's IPv4 address, and where the address lies in the answer.
_SIOCGIFADDR = 0x8915
_ADDRESS = slice(20, 24)


def interface_with(address: str) -> str | None:
    """The interface of this machine that has an IPv4 address, or None. It asks the kernel and sends nothing."""
    if sys.platform != "linux":
        return None
    import fcntl

    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[_ADDRESS]) == address:
                    return name
    return None
