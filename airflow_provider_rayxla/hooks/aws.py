"""An AWS connection: the client for Airflow's own requests, and the settings that are passed to a job."""

from functools import cached_property
from pathlib import Path
from typing import Any

from airflow.sdk.log import mask_secret

from airflow_provider_rayxla.protocol.access import Access
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.secrets import hide_in_urls


class AwsConnection:
    """If `connection` is None, the machine's own credentials are used."""

    scheme = "s3"

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.extra: Json = connection.extra_dejson if connection else {}

    @cached_property
    def _hook(self) -> Any:
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

        hook: Any = AwsBaseHook(aws_conn_id=self.connection and self.connection.conn_id, client_type="s3")
        # The hook would look the connection up again, and if that failed it would use the machine's credentials with
        # only a warning.
        hook.get_connection = lambda conn_id: self.connection
        return hook

    @property
    def _extra_args(self) -> Json:
        of_s3 = self.extra.get("service_config", {}).get("s3", {})
        return {**({"RequestPayer": "requester"} if of_s3.get("requester_pays") else {}), **of_s3.get("extra_args", {})}

    def client(self) -> Any:
        from airflow_provider_rayxla.store.backends import s3

        client = self._hook.get_client_type(config=s3.config_of(self.extra.get("config_kwargs") or {}))
        return s3.with_extra_args(client, self._extra_args)

    @property
    def ca_bundle(self) -> Path | None:
        if not isinstance(verify := self.extra.get("verify"), str):
            return None
        if not Path(verify).is_file():
            raise ConfigurationError(f"`verify` of {self.connection.conn_id!r} is {verify!r}, which is not a CA file.")
        return Path(verify)

    def access(self, *, with_secrets: bool) -> Access:
        config, known = dict(self.extra.get("config_kwargs") or {}), self._hook.conn_config
        # These two settings name files on Airflow's machine, which the cluster does not have.
        config = {name: value for name, value in config.items() if name not in ("proxies_config", "client_cert")}
        if not with_secrets and hide_in_urls(config.get("proxies")) != config.get("proxies"):
            del config["proxies"]
        if "SSECustomerKey" in self._extra_args and not with_secrets:
            raise ConfigurationError("SSECustomerKey is a secret, which a job gets only with forward_credentials=True.")
        verify = False if known.verify is False else None
        return Access(known.get_service_endpoint_url("s3"), known.region_name, verify, config, self._extra_args)

    def keys(self) -> Json | None:
        if (found := self._hook.get_session().get_credentials()) is None:
            return None
        keys = found.get_frozen_credentials()
        for secret in filter(None, (keys.secret_key, keys.token)):
            mask_secret(secret)
        return {
            "aws_access_key_id": keys.access_key,
            "aws_secret_access_key": keys.secret_key,
            "aws_session_token": keys.token,
        }
