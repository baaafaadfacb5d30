"""The address of a cluster's dashboard, and the credentials for it."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from airflow_provider_rayxla.protocol.errors import ConfigurationError

DASHBOARD_PORT = 8265
_OTHER_PORTS = {6379: "Ray's GCS port", 10001: "Ray Client's port"}


@dataclass(frozen=True)
class Dashboard:
    url: str
    token: str | None = field(default=None, repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    verify: bool | str = True
    public_url: str | None = None

    def job_url(self, job_id: str) -> str:
        return f"{(self.public_url or self.url).rstrip('/')}/#/jobs/{job_id}"


def dashboard_url(host: str, port: int | None = None, scheme: str | None = None) -> str:
    """Complete a host that may come with or without scheme, port and path prefix.

    A bare host gets the dashboard's usual port. One with a scheme is a URL, and gets that scheme's port.
    """
    host = host.strip()
    if "@" in host:
        raise ConfigurationError("The Ray host holds credentials. Put the token in Password, and others in `headers`.")
    try:
        parts = urlsplit(host if "://" in host else f"//{host}")
        port = parts.port or port
    except ValueError as error:
        raise ConfigurationError(f"The Ray host {host!r} is not a URL: {error}.") from None
    name = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    advice = f"Use the dashboard, usually on port {DASHBOARD_PORT}: http://{name or 'ray-head'}:{DASHBOARD_PORT}."
    scheme = parts.scheme or (scheme if scheme in ("http", "https") else "")
    if not name or scheme not in ("", "http", "https"):
        raise ConfigurationError(f"The Ray host {host!r} is not an http or https address. {advice}")
    if port in _OTHER_PORTS:
        raise ConfigurationError(f"Port {port} is {_OTHER_PORTS[port]}, which does not take jobs. {advice}")
    if not scheme:
        port = port or DASHBOARD_PORT
        scheme = "https" if port == 443 else "http"
    return f"{scheme}://{name}{f':{port}' if port else ''}{parts.path.rstrip('/')}"
