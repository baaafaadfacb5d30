"""A store: its layout, and the versioned JSON documents in it."""

from __future__ import annotations

import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json, digest, map_strings
from airflow_provider_rayxla.protocol.errors import FormatError, NewerFormatError, StoreAccessError
from airflow_provider_rayxla.store.backends.storage import Storage, check_uri
from airflow_provider_rayxla.store.usage import Usage

FORMAT_VERSION = 3
# The format version that is written for each kind of document. The other kinds have not changed and are written as
# version 1, so that a job of the previous release can still read its lease and its stop request.
_VERSIONS = {"checkpoint": 3, "dataset": 3, "part": 3, "request": 3}

# Documents name other objects of their store relative to its root, so a store can be copied or mounted elsewhere.
_RELATIVE = "rayxla-store:/"


def check_format(document: Any, kind: str, uri: str, newest: int = FORMAT_VERSION) -> None:
    if not isinstance(document, dict) or document.get("format") != f"rayxla.{kind}":
        raise FormatError(f"{uri} is not a {kind} of this provider. Pass the URI that the upstream task returned.")
    if document["format_version"] > newest:
        raise NewerFormatError(
            f"{uri} has format version {document['format_version']}, and this release reads up to version "
            f"{newest}. Upgrade airflow-provider-rayxla."
        )


class Store:
    def __init__(self, storage: Storage, root: str) -> None:
        self.storage = storage
        self.root = check_uri(root, "store").rstrip("/")
        self.usage = Usage(storage, self.uri(""))

    @classmethod
    def containing(cls, storage: Storage, uri: str, folder: str) -> Store | None:
        """The store that has `uri` in its top-level `folder`, if the URI looks like that."""
        root, found, _ = uri.rpartition(f"/{folder}/")
        return cls(storage, root) if found and root not in ("", "s3:/", "gs:/") else None

    def uri(self, *parts: str) -> str:
        return "/".join((self.root, *parts))

    def relative(self, value: Any) -> Any:
        """`value` with this store's URIs in the form that does not depend on where the store is."""
        prefix = f"{self.root}/"
        return map_strings(value, lambda text: _RELATIVE + text[len(prefix) :] if text.startswith(prefix) else text)

    def encode(self, kind: str, body: Json, *, has_uris: bool = True) -> bytes:
        body = self.relative(body) if has_uris else body
        document = {"format": f"rayxla.{kind}", "format_version": _VERSIONS.get(kind, 1), **body}
        return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()

    def write(self, uri: str, kind: str, body: Json) -> None:
        self.storage.write(uri, self.encode(kind, body))

    def create(self, uri: str, kind: str, body: Json) -> bool:
        return self.storage.create(uri, self.encode(kind, body))

    def publish(self, folder: str, kind: str, body: Json, *, has_uris: bool = True) -> str:
        """Write a document under a name made from its content, so that the URI never holds anything else."""
        data = self.encode(kind, body, has_uris=has_uris)
        uri = f"{folder}/{hashlib.sha256(data).hexdigest()[:32]}.json"
        self.storage.write(uri, data)
        return uri

    def read(self, uri: str, kind: str) -> Json | None:
        """A document's body, or None if there is no such object."""
        try:
            return self.decode(self.storage.read(uri), uri, kind)
        except FileNotFoundError:
            return None

    def decode(self, data: bytes, uri: str, kind: str) -> Json:
        try:
            document = json.loads(data)
        except ValueError:
            raise FormatError(f"{uri} is damaged, or is not a {kind}: it does not hold JSON.") from None
        check_format(document, kind, uri)
        del document["format"], document["format_version"]
        if _RELATIVE.encode() in data:
            document = map_strings(
                document, lambda text: self.uri(text[len(_RELATIVE) :]) if text.startswith(_RELATIVE) else text
            )
        return dict(document)

    def mark_used(self, uri: str) -> None:
        """Protect an object from pruning for a while. Call this before checking that the object exists."""
        self.usage.mark(uri)

    def prove_conditional_writes(self) -> None:
        """Check that the server honors conditional writes. This is done once for each store and server.

        A server that ignores them would lose promotions, and could run a training twice.
        """
        if (server := self.storage.backend(self.root).server) is None:
            return
        proof = self.uri("index", "proofs", digest([server, self.root]))
        if self.storage.stat(proof):
            return
        self.storage.create(f"{proof}.probe", secrets.token_bytes(16))
        if self.storage.create(f"{proof}.probe", secrets.token_bytes(16)):
            raise StoreAccessError(
                f"The server of {self.root} ignores conditional writes, so it would lose promotions without an error. "
                "Use one that honours If-None-Match. For Google Cloud Storage, write gs:// instead of s3://."
            )
        self.storage.write(proof, b"")

    def content_uri(self, folder: str, data: bytes, suffix: str) -> str:
        return self.uri(folder, hashlib.sha256(data).hexdigest()[:32] + suffix)

    def put_bytes(self, folder: str, data: bytes, suffix: str) -> str:
        """Store content under its own checksum, once."""
        return self.put(self.content_uri(folder, data, suffix), data)

    def upload_uri(self, sha256: str, name: str) -> str:
        """Where a file from the Airflow worker goes. It keeps its name, which tells readers its type."""
        return self.uri("uploads", sha256[:32], name)

    def put(self, uri: str, content: bytes | Path, *, marked: bool = False) -> str:
        """Store content at a URI that is made from its checksum, unless it is there."""
        if not marked:
            self.mark_used(uri)
        entry = self.storage.stat(uri)
        if entry is None or entry.size != (content.stat().st_size if isinstance(content, Path) else len(content)):
            self.storage.upload(content, uri) if isinstance(content, Path) else self.storage.write(uri, content)
        return uri
