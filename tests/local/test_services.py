import pytest
from botocore.exceptions import ClientError

from airflow_provider_rayxla.local import flights
from airflow_provider_rayxla.local.s3 import S3Server
from airflow_provider_rayxla.local.stack import STORE_BUCKET, Stack


@pytest.fixture
def users_own_settings(monkeypatch):
    names = [
        "AWS_PROFILE",
        "AWS_SESSION_TOKEN",
        "RAY_ADDRESS",
        "AIRFLOW_CONN_RAY_DEFAULT",
        "AIRFLOW_HOME",
        "http_proxy",
    ]
    for name in names:
        monkeypatch.setenv(name, "http://127.0.0.1:1/the-users-own")


def test_moto_stands_in_where_seaweedfs_is_missing(tmp_path, monkeypatch, users_own_settings):
    monkeypatch.setenv("PATH", str(tmp_path))

    with S3Server(tmp_path) as server:
        server.create_bucket("bucket")
        server.client().put_object(Bucket="bucket", Key="key", Body=b"content")

        assert server.kind == "moto"
        assert server.client().get_object(Bucket="bucket", Key="key")["Body"].read() == b"content"


def test_seaweedfs_refuses_a_wrong_key(s3, monkeypatch):
    if s3.kind != "seaweedfs":
        pytest.skip("SeaweedFS is not on the path, and moto accepts any key")
    monkeypatch.setattr(s3, "secret_key", "wrong")

    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        s3.client().list_objects_v2(Bucket=STORE_BUCKET)


def test_the_users_own_settings_reach_no_service(tmp_path, users_own_settings):
    stack = Stack(tmp_path, tmp_path)

    for env in (stack.ray.env, stack.airflow.env):
        assert not [name for name, value in env.items() if "the-users-own" in value]
        assert env["HOME"].startswith(str(tmp_path.resolve()))
        assert "AWS_ENDPOINT_URL" not in env
    assert stack.ray.env["AWS_ACCESS_KEY_ID"] == stack.s3.access_key
    assert "AWS_ACCESS_KEY_ID" not in stack.airflow.env


def test_the_flights_come_as_twelve_monthly_files():
    files = flights.monthly_files()

    assert list(files) == [f"2013-{month:02}.csv" for month in range(1, 13)]
    assert all(content.startswith(b"year,month,day,") for content in files.values())
    assert sum(content.count(b"\n") - 1 for content in files.values()) == 336_776
