"""Refusals that the local servers never give, in the words of AWS and Google, and disks that are full."""

import json
import socket
import tempfile

import pytest
import torch

from airflow_provider_rayxla import errors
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
        (400, "InvalidRequest", "Something else is wrong", "", True),
    ],
)
def test_s3s_own_message_is_kept_with_what_to_do(status, code, message, advice, retryable):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"

    error = error_of(status, body, on_s3, "s3://bucket/key", "read")

    assert f"{code}: {message.rstrip('.')}" in error.message and advice in error.message
    assert error.retryable == retryable


@pytest.mark.parametrize("action", ["read", "write"])
@pytest.mark.parametrize(
    ("status", "message", "advice"),
    [
        (400, "Bucket is a requester pays bucket but no user project provided.", "a bucket of your own project"),
        (403, "Provided scope(s) are not authorized", "the scope cloud-platform"),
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


def test_a_full_node_cache_is_named_and_keeps_no_partial_file(tmp_path, monkeypatch):
    def fill(folder):
        (folder / "first").write_text("fits")
        (folder / "second").symlink_to("/dev/full")
        (folder / "second").write_text("does not")

    monkeypatch.setenv("RAYXLA_CACHE_DIR", str(tmp_path))

    with pytest.raises(errors.DiskFullError, match=f"{tmp_path} has .* set RAYXLA_CACHE_DIR to"):
        node_cache.made_once("code", "name", fill)
    assert list(tmp_path.glob("*/*")) == []
