"""Objects in Google Cloud Storage. An object's generation serves as its ETag."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from random import SystemRandom
from typing import Any

import google.auth
from google.api_core import exceptions
from google.api_core.retry import retry_base
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, RefreshError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage._media import _upload
from google.cloud.storage.client import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.retry import DEFAULT_RETRY
from requests import RequestException
from requests.adapters import HTTPAdapter

from airflow_provider_rayxla.protocol.access import Access
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import SourceError, StoreAccessError, StoreError
from airflow_provider_rayxla.store.backends.base import Entry

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_RIGHTS = {
    "read": "storage.objects.get",
    "list": "storage.objects.list",
    "write": "storage.objects.create, and storage.objects.delete to replace an object",
    "delete": "storage.objects.delete",
}
# What to do about refusals that no grant mends, by the words of Google's message.
_ADVICE = {
    "requester.pays": "Such buckets are not supported. Copy the files to a bucket of your own project.",
    r"scope\(s\) are not authorized|insufficient authentication scopes|Insufficient Permission": (
        "The machine's access scope forbids this, whatever its account may do. Give the node or its pool the scope "
        "cloud-platform, or use Workload Identity."
    ),
    "billing account|organization's policy|vpcServiceControls|violates constraint": "Ask the project's administrator.",
    "retention policy|under active .* hold": "A store needs a bucket in which objects can be replaced and deleted.",
    "Cloud KMS": "Enable the key, and let the project's Cloud Storage service agent use it.",
    "customer-supplied encryption key": "Such keys are not supported. Encrypt the files with Cloud KMS instead.",
}
# The client holds a chunk in memory, and its own default is 100 MiB.
_CHUNK_BYTES = 16 << 20

# Google's client draws from Python's global RNG in every upload and retry. That would change the random numbers that a
# model gets next, and so its weights, so the client is given an RNG of its own. tests/store/backends/test_contract.py
# fails if these private names change.
_upload.random = retry_base.random = SystemRandom()  # type: ignore[attr-defined,assignment,unused-ignore]


def credentials_for(anonymous: bool, key: Json | None) -> Any:
    """The credentials for a service account's key, or the machine's own if there is no key."""
    auth: Any = google.auth
    with _translating_errors("reach", "gs://"):
        if anonymous or (os.environ.get("STORAGE_EMULATOR_HOST") and not key):
            return auth.credentials.AnonymousCredentials()
        return (auth.load_credentials_from_dict(key, scopes=SCOPES) if key else auth.default(SCOPES))[0]


def client_for(access: Access, credentials: Any = None) -> Any:
    credentials = credentials or credentials_for(access.anonymous, access.keys)
    session = AuthorizedSession(credentials)  # type: ignore[no-untyped-call]
    for scheme in ("https://", "http://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=64))
    return Client(None, credentials, session, client_options={"api_endpoint": access.endpoint_url})


def _in_its_words(error: Any) -> str:
    """The service's message, without the request's URL. That of an upload lets anyone write to it."""
    with suppress(ValueError, AttributeError, LookupError, TypeError):
        return f"{str(error.response.json()['error']['message'])[:500].rstrip('.')}."
    text = str(getattr(error.response, "text", None) or error.message)
    return f"{re.sub(r'([A-Z]+ )?https?://[^ ]+ ?', '', text)[:500].strip().rstrip('.')}."


@contextmanager
def _translating_errors(action: str, uri: str) -> Iterator[None]:
    """Translate the errors of Google's client into this package's."""
    try:
        yield
    except exceptions.NotFound as error:
        if action in ("read", "delete") and "bucket does not exist" not in str(error):
            raise FileNotFoundError(uri) from None
        raise StoreAccessError(f"Cannot {action} {uri}: there is no such bucket.") from None
    except (
        exceptions.Forbidden,
        exceptions.Unauthorized,
        exceptions.BadRequest,
        exceptions.PreconditionFailed,
    ) as error:
        said = f"Cannot {action} {uri}: HTTP {error.code}. {_in_its_words(error)}"
        if advice := next((text for words, text in _ADVICE.items() if re.search(words, said, re.IGNORECASE)), None):
            raise StoreAccessError(f"{said} {advice}") from None
        if isinstance(error, exceptions.PreconditionFailed) and action == "read":
            raise SourceError(f"{uri} changed after it was listed. Run the task again.") from None
        if isinstance(error, exceptions.BadRequest | exceptions.PreconditionFailed):
            raise StoreError(said) from None
        right = named[0] if (named := re.search(r"storage\.objects\.\w+", str(error))) else _RIGHTS[action]
        raise StoreAccessError(f"{said} The credentials need {right}.") from None
    except (DefaultCredentialsError, RefreshError) as error:
        kind = StoreError if getattr(error, "retryable", False) else StoreAccessError
        raise kind(f"Cannot {action} {uri}: {error}. Check gcp_conn_id, or the machine's own credentials.") from None
    except (exceptions.GoogleAPIError, GoogleAuthError, RequestException, DataCorruption, InvalidResponse) as error:
        # Report only the error's type. Its text can quote an upload's URL, which lets anyone write to that upload.
        raise StoreError(f"Cannot {action} {uri}: {type(getattr(error, 'cause', None) or error).__name__}") from None


def _version(etag: str | None) -> dict[str, Any]:
    """Download options that check the generation. As with S3, the stored bytes are returned without being decoded."""
    return {"raw_download": True, "if_generation_match": int(etag) if etag else None}


def _entry(blob: Any) -> Entry:
    return Entry(f"gs://{blob.bucket.name}/{blob.name}", blob.size, str(blob.generation), blob.updated.timestamp())


class GCSBackend:
    def __init__(self, client: Any) -> None:
        self.client = client

    @property
    def server(self) -> str:
        return str(self.client.api_endpoint)

    def _blob(self, uri: str, chunk_size: int | None = None) -> Any:
        bucket, _, name = uri.removeprefix("gs://").partition("/")
        return self.client.bucket(bucket).blob(name, chunk_size)

    def read(self, uri: str) -> bytes:
        with _translating_errors("read", uri):
            return bytes(self._blob(uri).download_as_bytes(**_version(None)))

    def read_end(self, uri: str, count: int, etag: str | None = None) -> bytes:
        with _translating_errors("read", uri):
            return bytes(self._blob(uri).download_as_bytes(start=-count, checksum=None, **_version(etag)))

    def read_range(self, uri: str, start: int, end: int, etag: str | None = None) -> bytes:
        with _translating_errors("read", uri):
            return bytes(self._blob(uri).download_as_bytes(start=start, end=end - 1, checksum=None, **_version(etag)))

    def download(self, uri: str, path: Path, etag: str | None = None) -> None:
        with _translating_errors("read", uri), path.open("wb") as file:
            self._blob(uri).download_to_file(file, **_version(etag))

    def write(self, uri: str, data: bytes) -> None:
        with _translating_errors("write", uri):
            self._blob(uri).upload_from_string(data, "application/octet-stream", retry=DEFAULT_RETRY)

    def create(self, uri: str, data: bytes) -> bool:
        with _translating_errors("write", uri), suppress(exceptions.PreconditionFailed):
            self._blob(uri).upload_from_string(data, "application/octet-stream", if_generation_match=0)
            return True
        # The object may be our own, if the client repeated a request whose reply was lost.
        return self.read(uri) == data

    def upload(self, path: Path, uri: str) -> None:
        with _translating_errors("write", uri):
            blob = self._blob(uri, _CHUNK_BYTES)
            blob.upload_from_filename(str(path), "application/octet-stream", retry=DEFAULT_RETRY)

    def stat(self, uri: str) -> Entry | None:
        blob = self._blob(uri)
        with suppress(FileNotFoundError), _translating_errors("read", uri):
            blob.reload()
            return _entry(blob)
        return None

    def list(self, prefix: str) -> Iterator[Entry]:
        bucket, _, name = prefix.removeprefix("gs://").partition("/")
        with _translating_errors("list", prefix):
            blobs = self.client.list_blobs(
                bucket, prefix=name, fields="items(name,size,generation,updated),nextPageToken"
            )
            yield from (_entry(blob) for blob in blobs if not blob.name.endswith("/"))

    def delete(self, uris: Sequence[str]) -> None:
        for uri in uris:
            with suppress(FileNotFoundError), _translating_errors("delete", uri):
                self._blob(uri).delete(retry=DEFAULT_RETRY)

    def unfinished(self, prefix: str) -> Iterator[Entry]:
        """There are none to clean up, because GCS itself drops an upload that is not completed within a week."""
        return iter(())

    def abort(self, upload: Entry) -> None:
        raise FileNotFoundError(upload.uri)
