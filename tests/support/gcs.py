"""gcp-storage-emulator, behind a relay that adds what Google documents and the emulator lacks."""

import json
import re
import threading
from urllib.parse import parse_qs, quote, unquote, urlsplit

from gcp_storage_emulator.server import create_server

from airflow_provider_rayxla.local.isolation import LOOPBACK, free_port
from airflow_provider_rayxla.protocol.access import Access
from airflow_provider_rayxla.store.backends.gcs import client_for
from tests.support.proxy import Proxy

BUCKET = "in-gcs"


def _object(path, body):
    """The path of the metadata of the object that a request is about."""
    parts = urlsplit(path)
    if found := re.fullmatch(r".*/b/([^/]+)/o/(.+)", parts.path):
        bucket, name = found[1], unquote(found[2])
    else:
        bucket, name = parts.path.split("/")[-2], json.loads(re.search(rb"\{.*\}", body)[0])["name"]
    return f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}"


class Emulator(Proxy):
    """`ifGenerationMatch` must be the live object's generation, or 0 where there is none. Else the answer is 412.

    A range may also count from the end.
    """

    def __init__(self):
        port = free_port()
        super().__init__(f"http://{LOOPBACK}:{port}")
        self._emulator = create_server(LOOPBACK, port, in_memory=True, default_bucket=BUCKET)
        self._atomic = threading.Lock()
        self.extra = {"endpoint_url": self.url, "is_anonymous": True}

    def client(self):
        return client_for(Access(self.url, anonymous=True))

    def forward(self, method, path, body, headers):
        query = parse_qs(urlsplit(path).query)
        wanted = None if "upload_id" in query else query.get("ifGenerationMatch", [None])[0]
        from_end = re.fullmatch(r"bytes=-(\d+)", headers.get("range", ""))
        with self._atomic:
            if wanted or from_end:
                status, data, _ = super().forward("GET", _object(path, body), b"", {})
                live = json.loads(data) if status == 200 else {"generation": "0", "size": 0}
                if wanted not in (None, live["generation"]) and (status == 200 or method != "GET"):
                    return 412, b'{"error": {"code": 412}}', [("Content-Type", "application/json")]
                if from_end:
                    headers["range"] = f"bytes={max(0, int(live['size']) - int(from_end[1]))}-"
            return super().forward(method, path, body, headers)

    def __enter__(self):
        self._emulator.start()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._emulator.stop()
