"""Objects in S3, through boto3."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from random import SystemRandom
from typing import Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from boto3.session import Session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from botocore.retries import standard

from airflow_provider_rayxla.protocol.errors import SourceError, StoreAccessError, StoreError
from airflow_provider_rayxla.store.backends.base import Entry

# The parts of a connection that have no standard AWS variable reach a job through this one, as JSON.
OPTIONS_VARIABLE = "RAYXLA_S3_OPTIONS"

_RETRY_COUNT = 8
CLIENT_CONFIG = Config(
    connect_timeout=10,
    read_timeout=60,
    retries={"mode": "standard", "max_attempts": _RETRY_COUNT},
    max_pool_connections=64,
    # Many S3 servers reject the checksum trailers that boto3 sends by default. Manifests hold our own checksums.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_TRANSFER = TransferConfig(multipart_threshold=32 << 20, multipart_chunksize=16 << 20, max_concurrency=6)
_MISSING = {"404", "NoSuchKey", "NotFound"}
_REFUSED = {"403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "NoSuchBucket"}
_BODY_ATTEMPTS = 5


def ambient_client() -> Any:
    """A client with the credentials and endpoint of this process's environment."""
    options = json.loads(os.environ.get(OPTIONS_VARIABLE, "{}"))
    config = CLIENT_CONFIG.merge(Config(s3=options["s3"])) if options.get("s3") else CLIENT_CONFIG
    client = Session().client("s3", config=config, verify=options.get("verify"))
    # botocore draws its pauses from Python's global generator. A retry in the background would then change what a
    # model draws next, and so its weights. The id is botocore's own; test_s3.py fails if it changes.
    client.meta.events.unregister("needs-retry.s3", unique_id="retry-config-s3")
    client.meta.events.register("needs-retry.s3", _pause_before_retry)  # type: ignore[arg-type]
    return client


def _pause_before_retry(**request: Any) -> float | None:
    """botocore's standard retries, with a generator of their own."""
    context = standard.RetryEventAdapter().create_retry_context(**request)
    if not standard.StandardRetryConditions(max_attempts=_RETRY_COUNT + 1).is_retryable(context):
        return None
    return float(standard.ExponentialBackoff(random=SystemRandom().random).delay_amount(context))


def _locate(uri: str) -> dict[str, str]:
    # Not urlparse: "?" and "#" are ordinary characters in a key.
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _code(error: BaseException | None) -> str:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, ClientError) else ""


@contextmanager
def _typed(action: str, uri: str) -> Iterator[None]:
    try:
        yield
    except (NoCredentialsError, ParamValidationError) as error:
        raise StoreAccessError(f"Cannot {action} {uri}: {error}. Check the URI and the credentials.") from None
    except (ClientError, BotoCoreError, Boto3Error) as error:
        code = _code(error) or _code(error.__context__)
        if code in _MISSING:
            raise FileNotFoundError(uri) from None
        if code in _REFUSED:
            raise StoreAccessError(f"Cannot {action} {uri}: {code}. Check the bucket and the credentials.") from None
        if code in ("412", "PreconditionFailed"):
            raise SourceError(f"{uri} changed after it was listed. Run the task again.") from None
        # Only the code: an S3 error's text can quote the request's signature and access key.
        raise StoreError(f"Cannot {action} {uri}: {code or error}") from None


class S3Backend:
    def __init__(self, client: Any) -> None:
        self.client = client

    def _get(self, uri: str, sink: Callable[[bytes], object], etag: str | None = None) -> None:
        """Stream one version of an object. boto3 does not retry a body that breaks off, so this picks it up again."""
        received, failures = 0, 0
        with _typed("read", uri):
            while True:
                extra = {"IfMatch": f'"{etag}"'} if etag else {}
                if received:
                    extra["Range"] = f"bytes={received}-"
                response = self.client.get_object(**_locate(uri), **extra)
                etag = response["ETag"].strip('"')
                try:
                    for block in response["Body"].iter_chunks(1 << 20):
                        sink(block)
                        received += len(block)
                    return
                except BotoCoreError:
                    failures += 1
                    if failures == _BODY_ATTEMPTS:
                        raise

    def read(self, uri: str) -> bytes:
        blocks: list[bytes] = []
        self._get(uri, blocks.append)
        return b"".join(blocks)

    def read_end(self, uri: str, count: int, etag: str | None = None) -> bytes:
        with _typed("read", uri):
            version = {"IfMatch": f'"{etag}"'} if etag else {}
            return bytes(self.client.get_object(**_locate(uri), **version, Range=f"bytes=-{count}")["Body"].read())

    def download(self, uri: str, path: Path, etag: str | None = None) -> None:
        with path.open("wb") as file:
            self._get(uri, file.write, etag)

    def write(self, uri: str, data: bytes) -> None:
        with _typed("write", uri):
            self.client.put_object(**_locate(uri), Body=data)

    def create(self, uri: str, data: bytes) -> bool:
        with _typed("write", uri):
            for attempt in range(8):
                try:
                    self.client.put_object(**_locate(uri), Body=data, IfNoneMatch="*")
                    return True
                except ClientError as error:
                    if _code(error) in ("412", "PreconditionFailed"):
                        # The object may be our own, if boto3 repeated a request whose reply was lost.
                        return self.read(uri) == data
                    if _code(error) not in ("409", "ConditionalRequestConflict"):
                        raise
                    time.sleep(0.1 * 2**attempt)
        raise StoreError(f"Cannot write {uri}: other writers kept conflicting with this one.")

    def upload(self, path: Path, uri: str) -> None:
        with _typed("write", uri):
            self.client.upload_file(str(path), **_locate(uri), Config=_TRANSFER)

    def stat(self, uri: str) -> Entry | None:
        try:
            with _typed("read", uri):
                head = self.client.head_object(**_locate(uri))
        except FileNotFoundError:
            return None
        return Entry(uri, head["ContentLength"], head["ETag"].strip('"'), head["LastModified"].timestamp())

    def list(self, prefix: str) -> Iterator[Entry]:
        bucket, key = _locate(prefix).values()
        with _typed("list", prefix):
            for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
                for item in page.get("Contents", []):
                    if not item["Key"].endswith("/"):
                        uri = f"s3://{bucket}/{item['Key']}"
                        yield Entry(uri, item["Size"], item["ETag"].strip('"'), item["LastModified"].timestamp())

    def delete(self, uris: Sequence[str]) -> None:
        for uri in uris:
            with _typed("delete", uri):
                self.client.delete_object(**_locate(uri))

    def unfinished(self, prefix: str) -> Iterator[Entry]:
        bucket, key = _locate(prefix).values()
        with _typed("list the unfinished uploads of", prefix):
            for page in self.client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=key):
                for item in page.get("Uploads", []):
                    # Not every server says when an upload began, but each says when its parts arrived.
                    parts = self.client.list_parts(Bucket=bucket, Key=item["Key"], UploadId=item["UploadId"]).get(
                        "Parts", []
                    )
                    times = [
                        when for when in (item.get("Initiated"), *(part["LastModified"] for part in parts)) if when
                    ]
                    if times:
                        size = sum(part["Size"] for part in parts)
                        yield Entry(f"s3://{bucket}/{item['Key']}", size, item["UploadId"], max(times).timestamp())

    def abort(self, upload: Entry) -> None:
        with _typed("abort the upload of", upload.uri):
            self.client.abort_multipart_upload(**_locate(upload.uri), UploadId=upload.etag)
