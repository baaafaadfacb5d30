"""An HTTP proxy in front of a real server on loopback, for the faults that the server will not give on demand."""

import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

CUT, HANG, LOSE_REPLY = "cut", "hang", "lose the reply"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def _reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in headers:
            if name.lower() not in ("transfer-encoding", "connection", "date", "server", "content-length"):
                self.send_header(name, value)
        length = dict(headers).get("Content-Length", 0) if self.command == "HEAD" else len(body)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def _serve(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.removeprefix(proxy.prefix)
        fault = proxy.fault(self.command, path) if self.path.startswith(proxy.prefix) else 404
        fault = fault or proxy.demands(self.command, self.headers)
        proxy.requests.append({"method": self.command, "path": path, "headers": self.headers, "fault": fault})
        if isinstance(fault, int):
            return self._reply(fault, b"the proxy says no")
        if fault == HANG:
            proxy.released.wait(120)
        if fault in (None, LOSE_REPLY):
            headers = {name: value for name, value in self.headers.items() if name not in proxy.consumed}
            status, data, answered = proxy.forward(self.command, path, body, headers)
            proxy.bytes_sent += len(data)
            if fault is None:
                return self._reply(status, data, answered)
        self.close_connection = True
        return self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_POST = do_PUT = do_HEAD = do_DELETE = _serve


class Proxy:
    """Set `fault` to a function of method and path that returns None, an HTTP status, CUT, HANG or LOSE_REPLY.

    `demands` is the same, of method and headers.
    """

    def __init__(self, target_url, prefix="", tls=None):
        self.target, self.prefix = urlsplit(target_url).netloc, prefix
        self.consumed = {"Expect"}
        self.requests, self.bytes_sent = [], 0
        self.released = threading.Event()
        self.heal()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy, self._server.handle_error = self, lambda *args: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}{prefix}"

    def forward(self, method, path, body, headers):
        upstream = http.client.HTTPConnection(self.target, timeout=60)
        upstream.request(method, path, body, headers)
        response = upstream.getresponse()
        data = response.read()
        upstream.close()
        return response.status, data, response.getheaders()

    def heal(self):
        self.fault = self.demands = lambda method, path: None

    def faults(self, fault, containing=""):
        return [request for request in self.requests if request["fault"] == fault and containing in request["path"]]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()
