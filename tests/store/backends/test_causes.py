"""Refusals that the local servers never give, in the words of AWS and Google, and disks that are full."""

import json
import socket
import tempfile
from pathlib import Path

import pytest
import torch

from airflow_provider_rayxla import errors
from airflow_provider_rayxla.cluster.feed import weights
from airflow_provider_rayxla.protocol.access import Access
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends import gcs, s3
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.usercode.building import as_typed
from tests.support.proxy import Proxy


def error_of(status, body, make_storage, uri, action):
    with Proxy("http://127.0.0.1:9") as server:
        server.forward = lambda *request: (status, body.encode(), [])
        with pytest.raises(errors.StoreError) as raised:
            getattr(make_storage(server.url), action)(*((uri, b"") if action == "write" else (uri,)))
    return raised.value


def on_s3(url):
    keys = {"aws_access_key_id": "AKIAEXAMPLE", "aws_secret_access_key": "secret"}
    return Storage(lambda: s3.client_for(Access(url, "us-east-1", keys=keys)))


def on_gcs(url):
    return Storage(make_gcs=lambda: gcs.client_for(Access(url, anonymous=True)))


@pytest.mark.parametrize(
    ("status", "code", "message", "advice", "retryable"),
    [
        (400, "ExpiredToken", "The provided token has expired.", "Renew the connection's session token", True),
        (403, "InvalidObjectState", "The operation is not valid for the object's storage class", "Restore", False),
        (400, "KMS.DisabledException", "arn:aws:kms:us-east-1:111122223333:key/12ab is disabled.", "Enable", False),
        (400, "AccessControlListNotSupported", "The bucket does not allow ACLs", "Remove ACL", False),
        (403, "AllAccessDisabled", "All access to this object has been disabled", "owner", False),
        (400, "InvalidStorageClass", "The storage class you specified is not valid", "extra_args", False),
        (400, "InvalidRequest", "Something else is wrong", "", True),
    ],
)
def test_s3s_own_message_is_kept_with_what_to_do(status, code, message, advice, retryable):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"

    error = error_of(status, body, on_s3, "s3://bucket/key", "read")

    assert f"{code}: {message.rstrip('.')}" in error.message and advice in error.message
    assert error.retryable == retryable


@pytest.mark.parametrize(
    ("action", "status", "code", "message", "kept"),
    [
        ("stat", 400, "ExpiredToken", "The provided token has expired.", "token has expired"),
        (
            "read",
            400,
            "AuthorizationHeaderMalformed",
            "The authorization header is malformed; the region 'a-1' is wrong; expecting 'b-2'",
            "expecting 'b-2'",
        ),
        (
            "read",
            403,
            "AccessDenied",
            "User: x is not authorized to perform: s3:GetObject with an explicit deny in a service control policy",
            "in a service control policy, which no grant overrides",
        ),
    ],
)
def test_the_cause_is_found_behind_a_head_and_among_words_that_are_not_shown(action, status, code, message, kept):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"

    assert kept in error_of(status, body, on_s3, "s3://bucket/key", action).message


@pytest.mark.parametrize("action", ["read", "write"])
@pytest.mark.parametrize(
    ("status", "message", "advice"),
    [
        (400, "Bucket is a requester pays bucket but no user project provided.", "a bucket of your own project"),
        (403, "Provided scope(s) are not authorized", "the scope cloud-platform"),
        (403, "The billing account for the owning project is disabled in state closed", "administrator"),
        (412, "Request violates constraint 'constraints/gcp.restrictNonCmekServices'", "administrator"),
        (403, "Permission denied on Cloud KMS key", "service agent"),
        (400, "The target object is encrypted by a customer-supplied encryption key", "not supported"),
    ],
)
def test_googles_own_message_is_kept_and_no_grant_is_advised(status, message, advice, action):
    body = json.dumps({"error": {"code": status, "message": message}})

    error = error_of(status, body, on_gcs, "gs://bucket/key", action)

    assert message in error.message and advice in error.message and not error.retryable
    assert "storage.objects" not in error.message and "http:" not in error.message


def test_a_full_temporary_folder_is_named_with_its_node_and_its_setting(tmp_path):
    (tmp_path / "model.ckpt").symlink_to("/dev/full")
    with pytest.raises(RuntimeError) as raised:
        torch.save(torch.zeros(100_000), tmp_path / "model.ckpt")

    error = as_typed(raised.value)

    assert isinstance(error, errors.DiskFullError)
    assert all(word in error.message for word in (socket.gethostname(), tempfile.gettempdir(), "TMPDIR"))


def test_numpy_and_the_weights_of_rows_report_a_full_disk_too(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(OSError, match="No space") as raised:
        weights.on_disk(100_000)

    for error in (raised.value, OSError("1000000 requested and 131056 written")):
        assert isinstance(as_typed(error), errors.DiskFullError)


def test_a_full_node_cache_is_named_and_keeps_no_partial_file(tmp_path, monkeypatch):
    def fill(folder):
        (folder / "first").write_text("fits")
        (folder / "second").symlink_to("/dev/full")
        (folder / "second").write_text("does not")

    monkeypatch.setenv("RAYXLA_CACHE_DIR", str(tmp_path))

    with pytest.raises(errors.DiskFullError, match=f"{tmp_path} has .* set RAYXLA_CACHE_DIR to"):
        node_cache.made_once("code", "name", fill)
    assert list(tmp_path.glob("*/*")) == []
