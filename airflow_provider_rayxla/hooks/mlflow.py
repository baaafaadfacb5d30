"""The HTTP connection to an MLflow server."""

import base64
from urllib.parse import urlsplit

from airflow.sdk.log import mask_secret

from airflow_provider_rayxla.hooks.connections import as_verify, find_connection
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.tracking.client import Server


def mlflow_server(conn_id: str) -> Server:
    """A login and a password are sent by basic authentication, and a password alone as a bearer token."""
    if (connection := find_connection(conn_id)) is None or not connection.host:
        raise ConfigurationError(
            f"There is no connection {conn_id!r} with a host. Add one of type `http` with MLflow's URL as host."
        )
    host, extra = connection.host.strip(), connection.extra_dejson
    if "@" in host:
        raise ConfigurationError(f"The host of the connection {conn_id!r} has credentials. Move them to their fields.")
    # In a connection that is given as a URI, Airflow takes https for the type and the path for the schema.
    scheme, path = "https" if connection.conn_type == "https" else "http", connection.schema or ""
    scheme, path = (path, "") if path in ("http", "https") else (scheme, path)
    parts = urlsplit(host if "://" in host else f"{scheme}://{host}")
    port = f":{connection.port}" if connection.port and not parts.port else ""
    password, authorization = connection.password or "", None
    if connection.login or password:
        token = base64.b64encode(f"{connection.login}:{password}".encode()).decode() if connection.login else password
        mask_secret(token)
        authorization = f"{'Basic' if connection.login else 'Bearer'} {token.strip()}"
    return Server(
        f"{parts.scheme}://{parts.netloc}{port}/{(parts.path or path).strip('/')}".rstrip("/"),
        authorization,
        as_verify(extra.get("verify")),
        extra.get("public_url") or None,
        extra.get("experiment") or None,
    )
