"""MLflow's REST API.

MLflow's own client reads its server and its credentials from the process's environment, and retries for minutes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from airflow_provider_rayxla.jobs.client import tls_settings
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import MlflowError
from airflow_provider_rayxla.store.backends.storage import Storage

_TIMEOUT, _UPLOAD_TIMEOUT = 10.0, 300.0
_PROXY = "/api/2.0/mlflow-artifacts/artifacts"
# These are answers, not failures: each call that can get one goes on accordingly.
_ABSENT, _PRESENT = "RESOURCE_DOES_NOT_EXIST", "RESOURCE_ALREADY_EXISTS"


@dataclass(frozen=True)
class Server:
    url: str
    # The value of the header Authorization.
    authorization: str | None = field(default=None, repr=False)
    verify: bool | str = True
    # The address as a browser sees it.
    public_url: str | None = None
    # Without one, each DAG has an experiment of its own name.
    experiment: str | None = None

    def page(self, path: str) -> str:
        return f"{(self.public_url or self.url).rstrip('/')}/#/{path}"


class Client:
    """`storage` writes the files of runs whose artifacts the server does not serve."""

    def __init__(self, server: Server, storage: Storage) -> None:
        self.server, self.storage = server, storage
        headers = {"Authorization": server.authorization} if server.authorization else {}
        self._http = httpx.Client(
            base_url=server.url, headers=headers, verify=tls_settings(server.verify), timeout=_TIMEOUT
        )

    def close(self) -> None:
        self._http.close()

    def _request(self, method: str, path: str, expected: str | None = None, **options: Any) -> Json:
        """The answer, which is empty if it is the `expected` error."""
        url = self.server.url
        try:
            response = self._http.request(method, path, **options)
        except httpx.LocalProtocolError:
            # The original error is dropped, because its text quotes the header.
            raise MlflowError("The MLflow connection's token holds a character that HTTP forbids.") from None
        except httpx.HTTPError as error:
            raise MlflowError(f"No answer from MLflow at {url}: {type(error).__name__}: {error}") from None
        status = response.status_code
        if status in (401, 403):
            raise MlflowError(
                f"MLflow at {url} refused the request with HTTP {status}. Check the connection's login and password, "
                "and that the server's --allowed-hosts has this address."
            )
        try:
            body: Json = dict(response.json())
        except (ValueError, TypeError):
            raise MlflowError(f"{url} answered with HTTP {status}, and not as MLflow does.") from None
        if response.is_success:
            return body
        if expected and body.get("error_code") == expected:
            return {}
        raise MlflowError(f"MLflow at {url} answered {path} with HTTP {status}: {str(body.get('message', body))[:500]}")

    def get(self, path: str, **query: Any) -> Json:
        """Empty if the thing does not exist."""
        return self._request("GET", f"/api/2.0/mlflow/{path}", _ABSENT, params=query)

    def post(self, path: str, **body: Any) -> Json:
        """Empty if the thing that it would create exists already."""
        return self._request("POST", f"/api/2.0/mlflow/{path}", _PRESENT, json=body)

    def search(self, path: str, key: str, **query: Any) -> Iterator[Json]:
        """A server that checks permissions can return an empty page that is not the last."""
        # Of the searches, only that for runs is a POST.
        ask = self.post if key == "runs" else self.get
        while True:
            page = ask(path, **query)
            yield from page.get(key, [])
            if not page.get("next_page_token"):
                return
            query["page_token"] = page["next_page_token"]

    def upload(self, run: Json, file: Path, name: str) -> None:
        """Add a file to the artifacts of a run, given by its `info`."""
        place = urlsplit(run["artifact_uri"])
        if place.scheme == "mlflow-artifacts" or _PROXY in place.path:
            folder = place.path.rpartition(_PROXY)[2].strip("/")
            with file.open("rb") as content:
                self._request("PUT", f"{_PROXY}/{folder}/{quote(name)}", content=content, timeout=_UPLOAD_TIMEOUT)
        elif place.scheme in ("s3", "gs"):
            self.storage.upload(file, f"{run['artifact_uri'].rstrip('/')}/{name}")
        else:
            raise MlflowError(
                f"The experiment keeps its files in {run['artifact_uri']}, to which Airflow cannot write. Use an "
                "experiment on S3 or GCS, or one whose files the server serves, as it does with "
                "--artifacts-destination."
            )
