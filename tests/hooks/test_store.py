"""The connections to the store and the sources, in Airflow and as a job gets them."""

import json
import sys

import pytest
from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException
from moto.server import ThreadedMotoServer

from airflow_provider_rayxla.errors import ConfigurationError, StoreAccessError
from airflow_provider_rayxla.hooks.store import StoreConnection, has_forwarded_keys
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.support.proxy import Proxy

KEY = {"type": "service_account", "private_key": "the-private-key"}


@pytest.fixture
def connect(monkeypatch, s3):
    def add(conn_id="aws_default", conn_type="aws", **extra):
        aws = {"endpoint_url": s3.endpoint, "region_name": s3.region} if conn_type == "aws" else {}
        fields = {"conn_type": conn_type, "login": s3.access_key, "password": s3.secret_key, "extra": aws | extra}
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(fields))

    return add


@pytest.fixture
def in_a_job(monkeypatch, s3):
    def storage(connection, root, forward=False):
        variables = connection.for_job(connection.open(root), forward).variables
        for name, value in (s3.credentials_env | variables).items():
            monkeypatch.setenv(name, value)
        return Storage()

    return storage


@pytest.mark.parametrize("side", ["airflow", "job"])
def test_every_write_is_encrypted_with_the_connections_key(connect, in_a_job, tmp_path, side, request):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    request.addfinalizer(server.stop)
    extra_args = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "the-key", "ACL": "bucket-owner-full-control"}
    (tmp_path / "large").write_bytes(bytes(33 << 20))
    with Proxy(f"http://127.0.0.1:{server.get_host_and_port()[1]}") as proxy:
        service_config = {"s3": {"extra_args": extra_args, "requester_pays": True}}
        connect(endpoint_url=proxy.url, service_config=service_config, config_kwargs={"user_agent_extra": "ours"})
        connection = StoreConnection("aws_default")
        storage = connection.storage if side == "airflow" else in_a_job(connection, "s3://locked")
        client = storage.backend("s3://locked").client
        client.create_bucket(Bucket="locked", ACL="private")
        proxy.requests.clear()

        storage.write("s3://locked/a", b"")
        storage.create("s3://locked/b", b"")
        storage.upload(tmp_path / "large", "s3://locked/c")

        keys = [
            client.head_object(Bucket="locked", Key=one.uri[-1])["SSEKMSKeyId"] for one in storage.list("s3://locked/")
        ]
    assert keys == ["the-key"] * 3
    assert sum(one["headers"]["x-amz-acl"] == "bucket-owner-full-control" for one in proxy.requests) == 3
    assert {
        (one["headers"]["x-amz-request-payer"], "ours" in one["headers"]["User-Agent"]) for one in proxy.requests
    } == {("requester", True)}


def test_a_misspelt_extra_argument_is_refused(connect, store):
    connect(service_config={"s3": {"extra_args": {"SSEKMSKeyID": "the-key"}}})

    with pytest.raises(ConfigurationError, match="Did you mean 'SSEKMSKeyId'"):
        StoreConnection("aws_default").storage.write(f"{store}/a", b"")


def test_no_secret_of_a_connection_goes_to_a_job_unless_it_is_forwarded(connect, s3):
    connect(config_kwargs={"proxies": {"https": "http://me:proxy-password@127.0.0.1:1"}})
    connect("other")
    connect("google", "google_cloud_platform", keyfile_dict=json.dumps(KEY))
    connection = StoreConnection("aws_default", "google", "other")

    plain, forwarded = (connection.for_job(connection.open("gs://b"), on).variables for on in (False, True))

    for secret in ("proxy-password", s3.secret_key, "the-private-key"):
        assert secret not in str(plain) and secret in str(forwarded)
    assert (has_forwarded_keys(plain), has_forwarded_keys(forwarded)) == (False, True)


@pytest.mark.parametrize("side", ["airflow", "job"])
def test_only_sources_go_through_their_own_connection(connect, in_a_job, s3, store, side):
    with Proxy(s3.endpoint) as other:
        connect()
        connect("other", endpoint_url=other.url)
        connection = StoreConnection("aws_default", None, "other")
        storage = connection.storage if side == "airflow" else in_a_job(connection, store)

        storage.write(f"{store}/a", b"data")

        assert (storage.sources.read(f"{store}/a"), [one["method"] for one in other.requests]) == (b"data", ["GET"])


def test_sources_on_aws_are_not_sought_on_the_stores_own_server(connect, in_a_job, store):
    connect()
    connect("other", endpoint_url=None, region_name="eu-west-1")

    sources = in_a_job(StoreConnection("aws_default", None, "other"), store).sources

    assert sources.backend("s3://b").server == "https://s3.eu-west-1.amazonaws.com"


@pytest.mark.parametrize("failing", [[0], [1], [1, 2]])
def test_a_failed_look_up_never_falls_back_to_ambient_credentials(connect, monkeypatch, s3, failing):
    connect(note=f"a client of its own for {failing}")
    look_up, calls = BaseHook.get_connection, iter(range(9))

    def flaky(*args):
        if next(calls) in failing:
            raise AirflowNotFoundException("The database is busy.")
        return look_up(args[-1])

    monkeypatch.setattr(BaseHook, "get_connection", flaky)

    assert StoreConnection("aws_default").storage.backend("s3://b").server == s3.endpoint


def test_a_default_connection_that_a_job_began_with_is_not_replaced_by_ambient_credentials():
    with pytest.raises(ConfigurationError, match="no connection 'aws_default'"):
        StoreConnection("aws_default", must_exist=True).storage.backend("s3://b")


def test_a_server_that_ignores_conditional_writes_is_refused_and_a_sound_one_is_asked_once(connect, s3, store):
    with Proxy(s3.endpoint) as proxy:
        connect(endpoint_url=proxy.url)
        sound = StoreConnection("aws_default").open(store)
        sound.prove_conditional_writes()
        proxy.requests.clear()
        sound.prove_conditional_writes()
        assert [one["method"] for one in proxy.requests] == ["HEAD"]

    client = s3.client()
    client.meta.events.register(
        "provide-client-params.s3", lambda params, **_: params.pop("IfNoneMatch", None) and None
    )
    with pytest.raises(StoreAccessError, match="ignores conditional writes"):
        Alias(Store(Storage(lambda: client), store), "m", "production").append(lambda history: pytest.fail("asked"))


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"key_secret_name": "a"}, "key_secret_name, which is not read"),
        ({"key_path": "/absent"}, "cannot be read as JSON"),
    ],
)
def test_a_google_connection_that_cannot_be_used_is_refused(connect, extra, words):
    connect("google", "google_cloud_platform", **extra)

    with pytest.raises(ConfigurationError, match=words):
        StoreConnection(None, "google").storage.backend("gs://b")


def test_a_google_connections_key_signs_its_requests(connect, gcs):
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    with Proxy(gcs.url) as tokens:
        tokens.forward = lambda *request: (200, b'{"access_token": "granted", "expires_in": 3600}', [])
        key = {
            **KEY,
            "private_key": pem.decode(),
            "client_email": "me@example.invalid",
            "token_uri": tokens.url,
            "project_id": "p",
        }
        connect("google", "google_cloud_platform", keyfile_dict=key, endpoint_url=gcs.url)

        StoreConnection(None, "google").storage.write("gs://in-gcs/signed", b"")

    assert [one["headers"]["Authorization"] for one in gcs.requests if one["method"] == "POST"][-1] == "Bearer granted"


def test_gcs_without_googles_client_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "airflow_provider_rayxla.store.backends.gcs", None)
    monkeypatch.delattr("airflow_provider_rayxla.store.backends.gcs", raising=False)

    with pytest.raises(ConfigurationError, match="needs the package google-cloud-storage"):
        Storage().backend("gs://in-gcs/object")
    with pytest.raises(ConfigurationError, match="needs the package google-cloud-storage"):
        StoreConnection(None)._gcp.client()
