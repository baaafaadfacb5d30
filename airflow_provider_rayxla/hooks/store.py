"""The store, through an AWS connection."""

import json
import threading
from functools import cached_property
from typing import Any

from airflow.sdk import BaseHook, conf
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store

DEFAULT_CONN_ID = "aws_default"
FORWARDED_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

# A boto3 client costs megabytes, so the triggers of one process share it for as long as the connection is unchanged.
_clients: dict[str, Any] = {}
_clients_lock = threading.Lock()


class StoreConnection:
    """`aws_conn_id=None` means ambient credentials."""

    def __init__(self, aws_conn_id: str | None) -> None:
        self.aws_conn_id = aws_conn_id
        self.storage = Storage(self._client)

    def open(self, root: str | None) -> Store:
        root = root or conf.get("rayxla", "store", fallback=None)
        if not root:
            raise ConfigurationError("No store is set. Pass store='s3://bucket/prefix', or set [rayxla] store.")
        return Store(self.storage, str(root))

    @cached_property
    def _connection(self) -> Any:
        try:
            return BaseHook.get_connection(self.aws_conn_id) if self.aws_conn_id else None
        except AirflowNotFoundException:
            # The amazon provider would only warn, and then act with whatever credentials the worker has.
            if self.aws_conn_id == DEFAULT_CONN_ID:
                return None
            raise ConfigurationError(
                f"There is no connection {self.aws_conn_id!r}. Add it, or pass aws_conn_id=None for ambient keys."
            ) from None

    @cached_property
    def _hook(self) -> Any:
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

        return AwsBaseHook(aws_conn_id=self.aws_conn_id if self._connection else None, client_type="s3")

    def _client(self) -> Any:
        from airflow_provider_rayxla.store.backends.s3 import CLIENT_CONFIG

        found = self._connection
        key = digest([found.login, found.password, found.extra] if found else None)
        with _clients_lock:
            if key not in _clients:
                own = self._hook.conn_config.botocore_config
                _clients[key] = self._hook.get_client_type(config=CLIENT_CONFIG.merge(own) if own else CLIENT_CONFIG)
            return _clients[key]

    def job_environment(self, forward_credentials: bool) -> dict[str, str]:
        """The variables that point a job, and the S3 libraries of the user's code, at the same server."""
        if self._connection is None and not forward_credentials:
            return {}
        from airflow_provider_rayxla.store.backends.s3 import OPTIONS_VARIABLE

        config = self._hook.conn_config
        options = {"verify": False} if config.verify is False else {}
        if config.botocore_config is not None and config.botocore_config.s3:
            options["s3"] = config.botocore_config.s3
        variables = {
            "AWS_ENDPOINT_URL_S3": config.get_service_endpoint_url("s3"),
            "AWS_REGION": config.region_name,
            "AWS_DEFAULT_REGION": config.region_name,
            OPTIONS_VARIABLE: json.dumps(options) if options else None,
        }
        forwarded = self._credentials() if forward_credentials else {}
        return {name: value for name, value in variables.items() if value} | forwarded

    def _credentials(self) -> dict[str, str]:
        found = self._hook.get_session().get_credentials()
        if found is None:
            raise ConfigurationError("forward_credentials is on, but Airflow has no AWS credentials to forward.")
        keys = found.get_frozen_credentials()
        for secret in filter(None, (keys.secret_key, keys.token)):
            mask_secret(secret)
        # An empty token hides the node's own, which would not match these keys.
        return dict(zip(FORWARDED_VARIABLES, (keys.access_key, keys.secret_key, keys.token or ""), strict=True))
