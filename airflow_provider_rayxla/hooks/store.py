"""The store and the sources, through Airflow's connections."""

import json
import threading
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from airflow.sdk import conf

from airflow_provider_rayxla.hooks import gcp
from airflow_provider_rayxla.hooks.aws import AwsConnection
from airflow_provider_rayxla.hooks.connections import find_connection
from airflow_provider_rayxla.hooks.gcp import GcpConnection
from airflow_provider_rayxla.protocol.access import (
    CA_BUNDLES,
    KEYS_VARIABLE,
    OPTIONS_VARIABLE,
    Access,
    JobAccess,
    access_name,
)
from airflow_provider_rayxla.protocol.codec import Json, digest, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store

Cloud = AwsConnection | GcpConnection

DEFAULT_CONN_ID = "aws_default"
FORWARDED_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

# A client costs megabytes, so the triggers of one process share it for as long as the connection is unchanged.
_clients: dict[str, Any] = {}
_clients_lock = threading.Lock()


def has_forwarded_keys(variables: Collection[str]) -> bool:
    return KEYS_VARIABLE in variables or all(name in variables for name in FORWARDED_VARIABLES)


def _required(conn_id: str | None, argument: str) -> Any:
    found = conn_id and find_connection(conn_id)
    if conn_id and not found:
        raise ConfigurationError(
            f"There is no connection {conn_id!r}. Add it, or pass {argument}=None to use the machine's own credentials."
        )
    return found


class StoreConnection:
    """The connections to the object stores.

    An id of None means the machine's own credentials. They are also used if `aws_default` does not exist, unless
    `must_exist` is set.
    """

    def __init__(
        self,
        aws_conn_id: str | None,
        gcp_conn_id: str | None = None,
        source_conn_id: str | None = None,
        *,
        must_exist: bool = False,
    ) -> None:
        self.aws_conn_id, self.gcp_conn_id, self.source_conn_id = aws_conn_id, gcp_conn_id, source_conn_id
        self._must_exist = must_exist
        self.storage = self._storage(of_sources=False)
        self.storage.sources = self._storage(of_sources=True) if source_conn_id else self.storage

    def _storage(self, *, of_sources: bool) -> Storage:
        return Storage(partial(self._client, "s3", of_sources), partial(self._client, "gs", of_sources))

    def open(self, root: str | None) -> Store:
        root = root or conf.get("rayxla", "store", fallback=None)
        if not root:
            raise ConfigurationError(
                "No store is set. Pass store='s3://bucket/prefix' to a task or --store to a command, or set [rayxla] "
                "store."
            )
        return Store(self.storage, str(root))

    @cached_property
    def _aws(self) -> AwsConnection:
        optional = self.aws_conn_id == DEFAULT_CONN_ID and not self._must_exist
        return AwsConnection(
            find_connection(DEFAULT_CONN_ID) if optional else _required(self.aws_conn_id, "aws_conn_id")
        )

    @cached_property
    def _gcp(self) -> GcpConnection:
        return GcpConnection(_required(self.gcp_conn_id, "gcp_conn_id"))

    @cached_property
    def _source(self) -> Cloud | None:
        found = _required(self.source_conn_id, "source_conn_id")
        return found and (GcpConnection if found.conn_type == gcp.CONN_TYPE else AwsConnection)(found)

    def uses_aws_connection(self, store: Store) -> bool:
        return store.root.startswith("s3://") and self._aws.connection is not None

    def _client(self, scheme: str, of_sources: bool) -> Any:
        own = self._source if of_sources else None
        cloud = own if own and own.scheme == scheme else self._aws if scheme == "s3" else self._gcp
        found = cloud.connection
        key = digest([scheme, found and [found.login, found.password, found.extra]])
        with _clients_lock:
            if key not in _clients:
                _clients[key] = cloud.client()
            return _clients[key]

    def for_job(self, store: Store, forward_credentials: bool) -> JobAccess:
        """The settings that make a job, and the S3 libraries in the user's code, use the same servers as Airflow."""
        in_gcs = store.root.startswith("gs://")
        clouds: dict[str, Cloud] = {}
        if self._aws.connection or (forward_credentials and not in_gcs):
            clouds["s3"] = self._aws
        if self._gcp.connection or (forward_credentials and in_gcs):
            clouds["gs"] = self._gcp
        if self._source:
            clouds[access_name(self._source.scheme, of_sources=True)] = self._source
        options = {name: cloud.access(with_secrets=forward_credentials) for name, cloud in clouds.items()}
        keys = {name: found for name, cloud in clouds.items() if forward_credentials and (found := cloud.keys())}
        if forward_credentials and ("gs" if in_gcs else "s3") not in keys:
            lacking = "gcp_conn_id has no key of its own" if in_gcs else "Airflow has no AWS credentials"
            raise ConfigurationError(f"forward_credentials is on, but {lacking} to forward.")
        if (of_sources := options.get("sources-s3")) and "s3" in options and options["s3"].endpoint_url:
            # A source connection without an endpoint means AWS itself. It must not inherit the store's endpoint from
            # the job's environment variables.
            options["sources-s3"] = replace(
                of_sources, config={"ignore_configured_endpoint_urls": True, **of_sources.config}
            )
        bundles = {name: path for name, cloud in clouds.items() if (path := cloud.ca_bundle)}
        options |= {name: replace(options[name], verify=name) for name in bundles}
        return JobAccess(_variables(options, keys), {f"{CA_BUNDLES}/{name}": path for name, path in bundles.items()})


def _variables(options: dict[str, Access], keys: dict[str, Json]) -> dict[str, str]:
    """Encode the settings as environment variables.

    AWS's standard ones are preferred, as `runtime_env` can set them.
    """
    variables: dict[str, str] = {}
    if s3 := options.get("s3"):
        named = {"AWS_ENDPOINT_URL_S3": s3.endpoint_url, "AWS_REGION": s3.region, "AWS_DEFAULT_REGION": s3.region}
        variables |= {name: value for name, value in named.items() if value}
        options = {**options, "s3": replace(s3, endpoint_url=None, region=None)}
    if "s3" in keys:
        # A missing session token is set to "". That overrides the node's own token, which would not match these keys.
        variables |= {name: keys["s3"][name.lower()] or "" for name in FORWARDED_VARIABLES}
    if options := {name: one for name, one in options.items() if one != Access() or name != "s3"}:
        variables[OPTIONS_VARIABLE] = json.dumps({name: to_json(one) for name, one in options.items()})
    if others := {name: one for name, one in keys.items() if name != "s3"}:
        variables[KEYS_VARIABLE] = json.dumps(others)
    return variables
