import json
import ssl

import pytest
import trustme

from airflow_provider_rayxla import RayHook
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.jobs.address import dashboard_url
from tests.support.proxy import Proxy


@pytest.mark.parametrize(
    ("host", "port", "url"),
    [
        ("head", None, "http://head:8265"),
        ("head", 9000, "http://head:9000"),
        ("head:443/ray/", None, "https://head:443/ray"),
        (" https://head/clusters/a/ ", None, "https://head/clusters/a"),
        ("http://head/a", 8265, "http://head:8265/a"),
        ("[::1]:8265", None, "http://[::1]:8265"),
    ],
)
def test_the_host_may_come_with_or_without_scheme_port_and_prefix(host, port, url):
    assert dashboard_url(host, port) == url


@pytest.mark.parametrize(
    ("host", "port"), [("ray://head:10001", None), ("head:6379", None), ("head", 6379), ("", None)]
)
def test_another_of_rays_addresses_gets_the_dashboard_port(host, port):
    with pytest.raises(ConfigurationError, match="port 8265"):
        dashboard_url(host, port)


@pytest.fixture
def hook(monkeypatch):
    def make(host, password=None, **extra):
        connection = {"conn_type": "ray", "host": host, "password": password, "extra": extra}
        monkeypatch.setenv("AIRFLOW_CONN_RAY_DEFAULT", json.dumps(connection))
        return RayHook()

    return make


def test_a_connection_made_for_astro_provider_ray_works(hook):
    dashboard = hook(None, address="http://head:8265", public_url="https://ray.example/").dashboard

    assert dashboard.url == "http://head:8265"
    assert dashboard.job_url("a") == "https://ray.example/#/jobs/a"


def test_tls_is_verified_unless_a_ca_or_false_is_given(hook, ray_cluster, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    with Proxy(ray_cluster.url, tls=tls) as proxy:
        worked, message = hook(proxy.url, ray_cluster.token).test_connection()
        assert not worked and "is not trusted" in message
        for verify in (str(tmp_path / "ca.pem"), False, "false"):
            assert hook(proxy.url, ray_cluster.token, verify=verify).test_connection()[0]


def test_a_gateways_authorization_header_and_the_token_travel_together(hook, ray_cluster, monkeypatch):
    with Proxy(ray_cluster.url) as proxy, Proxy(ray_cluster.url) as other:
        proxy.consumed.add("Authorization")
        monkeypatch.setenv("RAY_ADDRESS", other.url)
        worked, message = hook(proxy.url, ray_cluster.token, headers={"Authorization": "Basic abc"}).test_connection()

    assert worked, message
    assert proxy.requests[0]["headers"]["Authorization"] == "Basic abc"
    assert other.requests == []


@pytest.mark.parametrize(
    ("token", "works", "words"), [(..., True, "Ray 2."), ("wrong", False, "403"), (None, False, "401")]
)
def test_the_test_button_proves_the_token(airflow, ray_cluster, token, works, words):
    password = ray_cluster.token if token is ... else token
    body = {"connection_id": "tried", "conn_type": "ray", "host": ray_cluster.url, "password": password}

    reply = airflow.api.post("/connections/test", json=body).raise_for_status().json()

    assert reply["status"] is works and words in reply["message"], reply
