"""Ray's Jobs REST API.

Ray's own client has no timeouts, lets `RAY_ADDRESS` override its address and would bring Ray into Airflow.
"""

import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx

from airflow_provider_rayxla.jobs.address import Dashboard
from airflow_provider_rayxla.jobs.logs import with_lines_cut
from airflow_provider_rayxla.jobs.packaging.archives import Archive
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import (
    AuthenticationError,
    ClusterUnreachableError,
    ConfigurationError,
    RayXLAError,
)
from airflow_provider_rayxla.protocol.secrets import secrets_of_job
from airflow_provider_rayxla.store.backends.base import format_bytes

_TIMEOUT = 15.0
_UPLOAD_TIMEOUT = 300.0


@dataclass(frozen=True)
class JobInfo:
    """Ray's record of a job."""

    job_id: str
    status: str
    message: str = ""
    error_type: str | None = None
    exit_code: int | None = None
    node_id: str | None = None
    # Ray's internal id for the job, under which it lists the job's actors.
    driver_id: str | None = None
    # The names of the job's environment variables.
    variable_names: frozenset[str] = frozenset()
    # The secrets that the task sent with the job. A trigger has no other way to learn which values to mask.
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @property
    def ended(self) -> bool:
        return self.status in ("SUCCEEDED", "FAILED", "STOPPED")


def tls_settings(verify: bool | str) -> ssl.SSLContext | bool:
    if isinstance(verify, bool):
        return verify
    try:
        return ssl.create_default_context(cafile=verify)
    except OSError as error:
        raise ConfigurationError(f"`verify` must be true, false or a CA file; cannot load {verify}: {error}") from None


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:500]


def _retry_after(response: httpx.Response) -> float:
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return int(value) if value.isdigit() else max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0


class JobsClient:
    """One request per call. `ClusterUnreachableError` means that asking again may help."""

    def __init__(self, dashboard: Dashboard, transport: httpx.BaseTransport | None = None) -> None:
        self.dashboard = dashboard
        headers = httpx.Headers(dashboard.headers)
        if dashboard.token:
            # A proxy in front may need Authorization for itself; Ray then reads the token from its second header.
            name = "X-Ray-Authorization" if "Authorization" in headers else "Authorization"
            headers[name] = f"Bearer {dashboard.token}"
        self._http = httpx.Client(
            base_url=dashboard.url,
            headers=headers,
            verify=tls_settings(dashboard.verify),
            timeout=_TIMEOUT,
            transport=transport,
        )

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        url = self.dashboard.url
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    self._raise_for_status(response)
                yield response
        except httpx.LocalProtocolError:
            # The original error is dropped, because its text quotes the header.
            raise ConfigurationError("The Ray token or a header holds a character that HTTP forbids.") from None
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigurationError(
                    f"The certificate of {url} is not trusted: {error}. Set the connection's `verify` to its CA file."
                ) from None
            raise ClusterUnreachableError(f"No answer from {url}: {type(error).__name__}: {error}") from None

    def _raise_for_status(self, response: httpx.Response) -> None:
        """Raise for every failed response, except Ray's own answer that a job or package does not exist."""
        url, status = self.dashboard.url, response.status_code
        # The text is checked because an ingress also answers 404 when its backend is down, which must not look like a
        # lost job.
        if status == 404 and "does not exist" in response.text:
            return
        if status in (401, 403):
            raise AuthenticationError(f"{url} refused the request with HTTP {status}. {self._token_advice()}")
        if response.is_redirect:
            raise ConfigurationError(f"{url} answers with a redirect. Check the scheme, path prefix and `headers`.")
        if status == 413:
            size = format_bytes(int(response.request.headers.get("Content-Length", 0)))
            raise ConfigurationError(
                f"{url} rejected a request of {size} with HTTP 413. Raise the limit on a request's body at the ingress "
                "or proxy in front of Ray: nginx.ingress.kubernetes.io/proxy-body-size on Kubernetes, "
                "client_max_body_size in nginx. Or leave files out of working_dir with a .rayignore file."
            )
        if status == 400:
            raise ConfigurationError(f"{url} rejected the request with HTTP {status}: {_last_line(response.text)}")
        error = ClusterUnreachableError(f"{url} answered HTTP {status}: {_last_line(response.text)}")
        error.retry_after = _retry_after(response)
        raise error

    def _token_advice(self) -> str:
        if self.dashboard.token:
            return "Check the token in the connection's Password; leave it empty if the cluster has token auth off."
        return "Put the cluster's auth token in the connection's Password."

    def _call(self, method: str, path: str, **options: Any) -> Any:
        """The JSON reply, or None if what was asked for does not exist."""
        with self._open(method, path, **options) as response:
            if response.status_code == 404:
                return None
            try:
                return response.json() if response.read() else {}
            except ValueError:
                raise ClusterUnreachableError(f"{self.dashboard.url} answered, but not as a Ray dashboard.") from None

    def why_ended(self) -> RayXLAError | None:
        """Why the cluster itself is gone. Only the client of a DAG run's own cluster can tell."""
        return None

    def obstacles(self) -> list[str]:
        """What keeps nodes from joining the cluster. Only the client of a DAG run's own cluster can tell."""
        return []

    def ray_version(self) -> str:
        return str(self._call("GET", "/api/version")["ray_version"])

    def jobs(self) -> list[Json]:
        return list(self._call("GET", "/api/jobs/"))

    def job(self, job_id: str) -> JobInfo | None:
        """None if the cluster does not know the job."""
        body = self._call("GET", f"/api/jobs/{quote(job_id, safe='')}")
        if body is None:
            return None
        if "status" not in body:
            raise ClusterUnreachableError(f"{self.dashboard.url} answered, but not as a Ray dashboard.")
        variables = (body.get("runtime_env") or {}).get("env_vars") or {}
        return JobInfo(
            job_id=job_id,
            status=body["status"],
            message=body.get("message") or "",
            error_type=body.get("error_type"),
            exit_code=body.get("driver_exit_code"),
            node_id=body.get("driver_node_id"),
            driver_id=body.get("job_id"),
            variable_names=frozenset(variables),
            secrets=tuple(secrets_of_job(variables)),
        )

    def submit(self, request: Json) -> None:
        self._call("POST", "/api/jobs/", json=request, timeout=60)

    def stop(self, job_id: str) -> None:
        self._call("POST", f"/api/jobs/{quote(job_id, safe='')}/stop")

    def delete(self, job_id: str) -> None:
        self._call("DELETE", f"/api/jobs/{quote(job_id, safe='')}")

    def ensure_package(self, archive: Archive) -> None:
        """Upload an archive unless the cluster has it.

        The check also makes Ray keep the archive for ten more minutes.
        """
        path = f"/api/packages/gcs/{archive.package_name}"
        if self._call("GET", path) is None:
            self._call("PUT", path, content=archive.compressed(), timeout=_UPLOAD_TIMEOUT)

    def live_actors(self, driver_id: str) -> int:
        """How many of a job's actors still run. Detached ones are meant to outlive it."""
        query = {
            "filter_keys": ["job_id", "state"],
            "filter_predicates": ["=", "="],
            "filter_values": [driver_id, "ALIVE"],
            "detail": "true",
        }
        actors = self._call("GET", "/api/v0/actors", params=query)["data"]["result"]["result"]
        return sum(not actor.get("is_detached") for actor in actors)

    def resources(self) -> dict[str, float]:
        """What the live nodes have, in total."""
        totals: dict[str, float] = {}
        for node in self._call("GET", "/api/v0/nodes", params={"limit": 10_000})["data"]["result"]["result"]:
            if node["state"] != "ALIVE":
                continue
            for name, amount in node["resources_total"].items():
                totals[name] = totals.get(name, 0) + amount
        return totals

    def log_tail(self, job: JobInfo, lines: int, most_bytes: int) -> bytes | None:
        """The last lines of a job's output, each cut short, or None if they are still more than `most_bytes`."""
        query = {"node_id": job.node_id, "filename": f"job-driver-{job.job_id}.log", "lines": lines}
        with self._open("GET", "/api/v0/logs/file", params=query) as response:
            return with_lines_cut(response.iter_bytes() if response.is_success else (), most_bytes)
