"""The `ray` connection type."""

import json
from functools import cached_property, lru_cache
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.log import mask_secret

from airflow_provider_rayxla.hooks.connections import as_verify, find_connection
from airflow_provider_rayxla.jobs.address import Dashboard, dashboard_url
from airflow_provider_rayxla.jobs.client import JobsClient
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError


@lru_cache(maxsize=32)
def _shared_client(dashboard: Dashboard) -> JobsClient:
    """One client for each dashboard, so that hundreds of triggers share one pool of HTTP connections."""
    return JobsClient(dashboard)


def _headers(value: Any) -> tuple[tuple[str, str], ...]:
    try:
        headers = json.loads(value) if isinstance(value, str) and value else value or {}
        return tuple((name, str(text)) for name, text in headers.items())
    except (ValueError, AttributeError):
        raise ConfigurationError("The Ray connection's `headers` must be a JSON object of names and values.") from None


class RayHook(BaseHook):
    """A Ray cluster, through its dashboard. Only the connection chooses the cluster; `RAY_ADDRESS` is not read."""

    conn_name_attr = "ray_conn_id"
    default_conn_name = "ray_default"
    conn_type = "ray"
    hook_name = "Ray"

    def __init__(self, ray_conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.ray_conn_id = ray_conn_id

    @cached_property
    def dashboard(self) -> Dashboard:
        if (connection := find_connection(self.ray_conn_id)) is None:
            raise ConfigurationError(
                f"There is no connection {self.ray_conn_id!r}. Add one of type `ray` with the dashboard's URL as host."
            )
        extra = connection.extra_dejson
        headers = _headers(extra.get("headers"))
        for _, value in headers:
            mask_secret(value)
        return Dashboard(
            url=dashboard_url(connection.host or extra.get("address") or "", connection.port, connection.schema),
            token=(connection.password or "").strip() or None,
            headers=headers,
            verify=as_verify(extra.get("verify")),
            public_url=extra.get("public_url") or None,
        )

    def get_conn(self) -> JobsClient:
        return _shared_client(self.dashboard)

    def test_connection(self) -> tuple[bool, str]:
        try:
            client = self.get_conn()
            version = client.ray_version()
            # The version route may need no authentication, so this request is what checks the token.
            client.job("rayxla-connection-test")
        except RayXLAError as error:
            return False, str(error)
        return True, f"Connected to Ray {version}."
