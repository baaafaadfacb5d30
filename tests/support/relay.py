"""Passing TCP connections from one network namespace to another."""

import ctypes
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class End(NamedTuple):
    """An address, in the machine's own namespace unless one is named."""

    ip: str
    port: int
    namespace: str | None = None

    def new_socket(self) -> socket.socket:
        # A socket stays in the namespace of the thread that made it.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._enter_and_make).result()

    def _enter_and_make(self) -> socket.socket:
        if self.namespace:
            with Path("/run/netns", self.namespace).open() as file:
                if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        made = socket.socket()
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return made


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 18):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


class Relay:
    def __init__(self, entry: End, target: End) -> None:
        self._target, self._server = target, entry.new_socket()
        self._server.bind((entry.ip, entry.port))
        self._server.listen(128)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._server.accept()[:1], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with suppress(OSError), client, self._target.new_socket() as server:
            server.connect((self._target.ip, self._target.port))
            requests = threading.Thread(target=_copy, args=(client, server), daemon=True)
            requests.start()
            _copy(server, client)
            requests.join()

    def close(self) -> None:
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
