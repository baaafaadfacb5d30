"""A Google Cloud connection. It is read without Google's provider, which would install Ray and more in Airflow."""

import json
from pathlib import Path
from typing import Any

from airflow.sdk.log import mask_secret

from airflow_provider_rayxla.protocol.access import Access
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.storage import importing_gcs

CONN_TYPE = "google_cloud_platform"
_NOT_READ = ("key_secret_name", "idp_issuer_url")


class GcpConnection:
    """If `connection` is None, the machine's own credentials are used."""

    scheme = "gs"
    ca_bundle = None

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        given = connection.extra_dejson if connection else {}
        self.extra: Json = {name.removeprefix(f"extra__{CONN_TYPE}__"): value for name, value in given.items() if value}

    def client(self) -> Any:
        with importing_gcs():
            from google.auth import impersonated_credentials

            from airflow_provider_rayxla.store.backends import gcs
        access = self.access(with_secrets=True)
        for name in filter(self.extra.get, _NOT_READ):
            raise ConfigurationError(
                f"The connection {self.connection.conn_id!r} has {name}, which is not read here. "
                "Use keyfile_dict, key_path, credential_config_file or the machine's own credentials."
            )
        credentials = gcs.credentials_for(access.anonymous, self._key())
        if chain := self.extra.get("impersonation_chain"):
            *delegates, target = [one.strip() for one in chain.split(",")] if isinstance(chain, str) else chain
            impersonated: Any = impersonated_credentials.Credentials
            credentials = impersonated(credentials, target, gcs.SCOPES, delegates or None)
        return gcs.client_for(access, credentials)

    def access(self, *, with_secrets: bool) -> Access:
        return Access(self.extra.get("endpoint_url"), anonymous=bool(self.extra.get("is_anonymous")))

    def _key(self) -> Json | None:
        given = self.extra.get("keyfile_dict") or self.extra.get("key_path") or self.extra.get("credential_config_file")
        try:
            if isinstance(given, str):
                given = json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
        except (OSError, ValueError) as error:
            name, cause = self.connection.conn_id, type(error).__name__
            raise ConfigurationError(f"The key of the connection {name!r} cannot be read as JSON: {cause}.") from None
        if given and given.get("private_key"):
            mask_secret(given["private_key"])
        return given

    def keys(self) -> Json | None:
        """The key to forward to a job. With impersonation there is none, as the job would act as another account."""
        return None if self.extra.get("impersonation_chain") else self._key()
