"""Objects in S3, through boto3."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import SystemRandom
from typing import Any

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from boto3.session import Session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError, SSLError
from botocore.retries import standard

from airflow_provider_rayxla.protocol.access import CA_BUNDLES, Access
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import (
    ConfigurationError,
    SourceError,
    StoreAccessError,
    StoreError,
    did_you_mean,
)
from airflow_provider_rayxla.store.backends.base import Entry

CLIENT_CONFIG = Config(
    connect_timeout=10,
    read_timeout=60,
    retries={"mode": "standard", "max_attempts": 8},
    max_pool_connections=64,
    # Many S3 servers reject the checksum trailers that boto3 sends by default. Manifests hold our own checksums.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_TRANSFER = TransferConfig(multipart_threshold=32 << 20, multipart_chunksize=16 << 20, max_concurrency=6)
_MISSING = {"404", "NoSuchKey", "NotFound"}
_REFUSED = {"403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "NoSuchBucket"}
_DENIED = {"403", "AccessDenied"}
# For each request, the action that an IAM policy must allow.
_ACTIONS = {
    **dict.fromkeys(("GetObject", "HeadObject"), "s3:GetObject"),
    **dict.fromkeys(("PutObject", "CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"), "s3:PutObject"),
    "ListObjectsV2": "s3:ListBucket",
    "DeleteObject": "s3:DeleteObject",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
    "ListParts": "s3:ListMultipartUploadParts",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
}
_BODY_ATTEMPTS = 5
# What to do about refusals that no retry mends, by the start of their code.
_ADVICE = {
    "InvalidObjectState": "It is archived. Restore it, or exempt its prefix from the bucket's lifecycle rule.",
    "AccessControlListNotSupported": "Remove ACL from the AWS connection's extra_args.",
    **dict.fromkeys(("AllAccessDisabled", "AccountProblem"), "Only the account's owner or AWS can lift that."),
    **dict.fromkeys(("InvalidBucketName", "KeyTooLongError"), "Correct the URI."),
    "InvalidStorageClass": "Correct StorageClass in the AWS connection's extra_args.",
    "AuthorizationHeaderMalformed": "Check the AWS connection's region_name and keys.",
    "KMS.Throttling": None,
    "KMS.": "Enable the KMS key of the object or the bucket, or name another in the connection's extra_args.",
}
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")


def config_of(config_kwargs: Json) -> Config:
    unsigned = {"signature_version": UNSIGNED} if config_kwargs.get("signature_version") == "unsigned" else {}
    return CLIENT_CONFIG.merge(Config(**{**config_kwargs, **unsigned}))


def client_for(access: Access) -> Any:
    """Make a client. Settings that `access` does not give come from this process's environment."""
    verify = access.verify
    if isinstance(verify, str):
        verify = os.environ.get("AWS_CA_BUNDLE") or str(Path(__file__).parents[2] / CA_BUNDLES / verify)
    where = {"endpoint_url": access.endpoint_url, "region_name": access.region, "verify": verify}
    session: Any = Session(**access.keys or {})
    client = session.client("s3", config=config_of(access.config), **where)
    # botocore draws its retry delays from Python's global RNG. A retry in the background would change the random
    # numbers that a model gets next, and so its weights, so its retry handler is replaced. The id is internal to
    # botocore, and test_s3.py fails if it changes.
    client.meta.events.unregister("needs-retry.s3", unique_id="retry-config-s3")
    attempts = client.meta.config.retries.get("total_max_attempts", 9)
    client.meta.events.register("needs-retry.s3", partial(_pause_before_retry, attempts))
    return with_extra_args(client, access.extra_args)


def _pause_before_retry(most_attempts: int, **request: Any) -> float | None:
    """botocore's standard retry policy, with an RNG of its own. Returns the delay, or None for no retry."""
    context = standard.RetryEventAdapter().create_retry_context(**request)
    if not standard.StandardRetryConditions(max_attempts=most_attempts).is_retryable(context):
        return None
    return float(standard.ExponentialBackoff(random=SystemRandom().random).delay_amount(context))


def with_extra_args(client: Any, extra_args: Json) -> Any:
    """Make the client add `extra_args` to its requests, each argument to the requests that accept it."""
    known = client.meta.service_model.operation_model("CreateMultipartUpload").input_shape.members.keys() - {
        "Bucket",
        "Key",
    }
    for name in extra_args.keys() - known:
        raise ConfigurationError(
            f"The AWS connection's extra_args has {name!r}, which S3 does not take.{did_you_mean(name, known)}"
        )

    def add(params: Json, model: Any, **_: Any) -> None:
        params.update({name: extra_args[name] for name in extra_args.keys() & model.input_shape.members})

    client.meta.events.register("provide-client-params.s3", add)
    return client


def _locate(uri: str) -> dict[str, str]:
    # Not urlparse: "?" and "#" are ordinary characters in a key.
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _code(error: BaseException | None) -> str:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, ClientError) else ""


def _denial(error: ClientError) -> str:
    action = _ACTIONS.get(error.operation_name, error.operation_name)
    if of_the_key := re.search(r"kms:\w+", str(error)):
        return f"{of_the_key[0]} is denied, which {action} needs on the KMS key"
    if of_a_policy := re.search(r"with an explicit deny in an? [\w -]+? policy", str(error)):
        return f"{action} is refused {of_a_policy[0]}, which no grant overrides"
    # Without the right to list the bucket, S3 also answers "access denied" for a key that does not exist.
    also = ", and s3:ListBucket on the bucket" if action == "s3:GetObject" else ""
    return f"{action} is denied. Allow it{also}, and give the connection the extra_args that the bucket demands"


def _in_its_words(error: BaseException | None) -> str:
    """The error's code and the service's message, unless that may quote the request's signature or access key."""
    message = str(error.response.get("Error", {}).get("Message") or "") if isinstance(error, ClientError) else ""
    if of_the_region := re.search(r"the region '[\w-]*' is wrong; expecting '[\w-]+'", message):
        message = of_the_region[0]
    is_safe = message and not re.search(r"(?i)signature|credential|access ?key|authorization|[A-Z0-9/+]{20}", message)
    return f"{_code(error)}: {message[:300].rstrip('.')}" if is_safe else _code(error)


@contextmanager
def _translating_errors(action: str, uri: str) -> Iterator[None]:
    """Translate boto3's errors into this package's."""
    try:
        yield
    except (NoCredentialsError, ParamValidationError) as error:
        raise StoreAccessError(f"Cannot {action} {uri}: {error}. Check the URI and the credentials.") from None
    except (ClientError, BotoCoreError, Boto3Error) as error:
        cause = error if isinstance(error, ClientError) else error.__context__
        code = _code(cause)
        if code in _DENIED and isinstance(cause, ClientError):
            raise StoreAccessError(f"Cannot {action} {uri}: {code}. {_denial(cause)}.") from None
        if isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
            advice = "Set `verify` in the AWS connection to the path of its CA bundle."
            raise StoreAccessError(
                f"Cannot {action} {uri}: the server's certificate is not trusted. {advice}"
            ) from None
        if code in _MISSING:
            raise FileNotFoundError(uri) from None
        if code in _REFUSED:
            raise StoreAccessError(f"Cannot {action} {uri}: {code}. Check the bucket and the credentials.") from None
        if code in ("412", "PreconditionFailed"):
            raise SourceError(f"{uri} changed after it was listed. Run the task again.") from None
        said = f"Cannot {action} {uri}: {_in_its_words(cause) or error}"
        if remedy := next((text for start, text in _ADVICE.items() if code.startswith(start)), None):
            raise StoreAccessError(f"{said}. {remedy}") from None
        if code in _EXPIRED:
            # A retry reads the connection again, and gives a new job the keys that it then has.
            raise StoreError(
                f"{said}. The temporary keys have run out. Renew the connection's session token. Keys that "
                "forward_credentials gave a job are not renewed, so give the nodes a role for long jobs."
            ) from None
        raise StoreError(said) from None


class S3Backend:
    def __init__(self, client: Any) -> None:
        self.client = client

    @property
    def server(self) -> str:
        return str(self.client.meta.endpoint_url)

    def _get(
        self, uri: str, sink: Callable[[bytes], object], etag: str | None = None, span: range | None = None
    ) -> None:
        """Stream one version of an object. boto3 does not retry an interrupted download, so this resumes it."""
        received, failures = span.start if span else 0, 0
        with _translating_errors("read", uri):
            while True:
                extra = {"IfMatch": f'"{etag}"'} if etag else {}
                if received or span:
                    extra["Range"] = f"bytes={received}-{span[-1] if span else ''}"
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
        with _translating_errors("read", uri):
            version = {"IfMatch": f'"{etag}"'} if etag else {}
            return bytes(self.client.get_object(**_locate(uri), **version, Range=f"bytes=-{count}")["Body"].read())

    def read_range(self, uri: str, start: int, end: int, etag: str | None = None) -> bytes:
        blocks: list[bytes] = []
        self._get(uri, blocks.append, etag, range(start, end))
        return b"".join(blocks)

    def download(self, uri: str, path: Path, etag: str | None = None) -> None:
        with path.open("wb") as file:
            self._get(uri, file.write, etag)

    def write(self, uri: str, data: bytes) -> None:
        with _translating_errors("write", uri):
            self.client.put_object(**_locate(uri), Body=data)

    def create(self, uri: str, data: bytes) -> bool:
        with _translating_errors("write", uri):
            for attempt in range(8):
                try:
                    self.client.put_object(**_locate(uri), Body=data, IfNoneMatch="*")
                    return True
                except ClientError as error:
                    if _code(error) in ("412", "PreconditionFailed"):
                        # The object may be our own, if boto3 repeated a request whose reply was lost.
                        return self.read(uri) == data
                    if _code(error) in ("501", "NotImplemented"):
                        raise StoreAccessError(f"Cannot write {uri}: the server has no conditional writes.") from None
                    if _code(error) not in ("409", "ConditionalRequestConflict"):
                        raise
                    time.sleep(0.1 * 2**attempt)
        raise StoreError(f"Cannot write {uri}: other writers kept conflicting with this one.")

    def upload(self, path: Path, uri: str) -> None:
        with _translating_errors("write", uri):
            self.client.upload_file(str(path), **_locate(uri), Config=_TRANSFER)

    def _head(self, uri: str) -> Any:
        try:
            return self.client.head_object(**_locate(uri))
        except ClientError as error:
            if _code(error) == "400":
                # The answer to a HEAD has no body, and so no cause. That to a GET has, such as an expired token.
                self.client.get_object(**_locate(uri), Range="bytes=0-0")["Body"].close()
            raise

    def stat(self, uri: str) -> Entry | None:
        try:
            with _translating_errors("read", uri):
                head = self._head(uri)
        except FileNotFoundError:
            return None
        return Entry(uri, head["ContentLength"], head["ETag"].strip('"'), head["LastModified"].timestamp())

    def list(self, prefix: str) -> Iterator[Entry]:
        bucket, key = _locate(prefix).values()
        with _translating_errors("list", prefix):
            for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
                for item in page.get("Contents", []):
                    if not item["Key"].endswith("/"):
                        uri = f"s3://{bucket}/{item['Key']}"
                        yield Entry(uri, item["Size"], item["ETag"].strip('"'), item["LastModified"].timestamp())

    def delete(self, uris: Sequence[str]) -> None:
        for uri in uris:
            with _translating_errors("delete", uri):
                self.client.delete_object(**_locate(uri))

    def unfinished(self, prefix: str) -> Iterator[Entry]:
        bucket, key = _locate(prefix).values()
        with _translating_errors("list the unfinished uploads of", prefix):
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
        with _translating_errors("abort the upload of", upload.uri):
            self.client.abort_multipart_upload(**_locate(upload.uri), UploadId=upload.etag)
