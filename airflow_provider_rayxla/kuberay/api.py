"""The requests to Kubernetes, in one namespace. Importing this needs the extra `kubernetes`."""

import base64
import json
from collections.abc import Callable
from typing import Any

from kubernetes import client
from urllib3.exceptions import HTTPError

from airflow_provider_rayxla.kuberay.manifest import GROUP, VERSION, dig
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ClusterUnreachableError, ConfigurationError

# The permissions that are needed, each as verb, API group and resource.
_RIGHTS = [
    *((verb, GROUP, "rayjobs") for verb in ("create", "get", "delete")),
    ("list", GROUP, "rayclusters"),
    ("list", "", "pods"),
]
_TOKEN_RIGHT = ("get", "", "secrets")
_TIMEOUT = 15
_ROLE = "docs/reference/kubernetes.md has the smallest Role."


class Kubernetes:
    """`ClusterUnreachableError` means that asking again may help."""

    def __init__(self, api: Any, namespace: str) -> None:
        self.namespace, self._host = namespace, api.configuration.host
        self._custom, self._core = client.CustomObjectsApi(api), client.CoreV1Api(api)
        self._authorization = client.AuthorizationV1Api(api)

    def check_rights(self, for_token: bool) -> None:
        """Check every permission before anything is created.

        A cluster that we may create but not delete would cost money until it expires.
        """
        missing = []
        for verb, group, resource in [*_RIGHTS, _TOKEN_RIGHT] if for_token else _RIGHTS:
            asked = {"namespace": self.namespace, "verb": verb, "group": group, "resource": resource}
            review = {"spec": {"resourceAttributes": asked}}
            if not dig(self._call(self._authorization.create_self_subject_access_review, review), "status", "allowed"):
                missing.append(f"{verb} {resource}{f'.{group}' if group else ''}")
        if missing:
            raise ConfigurationError(
                f"In the namespace {self.namespace}, the Kubernetes connection may not: {', '.join(missing)}. {_ROLE}"
            )

    def job(self, name: str) -> Json | None:
        return self._ray(self._custom.get_namespaced_custom_object, "rayjobs", name)

    def create_job(self, body: Json) -> Json | None:
        """Create the RayJob. Returns None if its name is taken."""
        # The server would otherwise drop a misspelt field, or an `authOptions` that its KubeRay does not know.
        return self._ray(self._custom.create_namespaced_custom_object, "rayjobs", body, field_validation="Strict")

    def delete_job(self, job: Json) -> None:
        """Delete exactly this RayJob, and not a later one with the same name."""
        # Foreground deletion removes the pods even while KubeRay's operator is down and its finalizer blocks the
        # RayJob's removal.
        options = {"propagationPolicy": "Foreground", "preconditions": {"uid": job["metadata"]["uid"]}}
        self._ray(self._custom.delete_namespaced_custom_object, "rayjobs", job["metadata"]["name"], body=options)

    def clusters(self, selector: str) -> list[Json]:
        found = self._ray(self._custom.list_namespaced_custom_object, "rayclusters", label_selector=selector)
        return list(dig(found, "items") or [])

    def pods(self, selector: str) -> list[Json]:
        found = self._call(self._core.list_namespaced_pod, self.namespace, label_selector=selector)
        return list(dig(found, "items") or [])

    def token(self, secret: str) -> str:
        value = dig(self._call(self._core.read_namespaced_secret, secret, self.namespace), "data", "auth_token")
        if not value:
            raise ClusterUnreachableError(f"There is no Secret {self.namespace}/{secret} with the key auth_token.")
        return base64.b64decode(value).decode().strip()

    def _ray(self, method: Callable[..., Any], plural: str, *arguments: Any, **options: Any) -> Json | None:
        return self._call(method, GROUP, VERSION, self.namespace, plural, *arguments, **options)

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Json | None:
        """Return the JSON reply, or None if the object does not exist or its name is already taken."""
        try:
            # Ask for the raw response, because the client may log the bodies that it parses, including a Secret's.
            reply = method(*arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT)
            return dict(json.loads(reply.data))
        except client.ApiException as error:
            self._refuse(error.status or 0, _status(error.body or error.reason or ""))
            return None
        except (HTTPError, OSError, json.JSONDecodeError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigurationError(f"The certificate of Kubernetes at {self._host} is not trusted.") from None
            raise ClusterUnreachableError(f"No answer from Kubernetes at {self._host}: {error}") from None

    def _refuse(self, code: int, status: Json) -> None:
        """Raise for every failure, except the server's own answer that a named object is missing or already exists."""
        message, named = str(status.get("message"))[:2000].strip(), dig(status, "details", "kind")
        if code in (404, 409) and named and named != "namespaces":
            return
        if code == 404 and not named:
            raise ConfigurationError(
                f"KubeRay is not installed: Kubernetes at {self._host} does not know the API {GROUP}/{VERSION}."
            )
        if code == 401:
            raise ConfigurationError(f"Kubernetes at {self._host} does not accept the connection's credentials.")
        if code in (400, 422):
            raise ConfigurationError(f"Kubernetes rejected the manifest: {message}")
        if code in (403, 404) and "exceeded quota" not in message:
            raise ConfigurationError(f"Kubernetes refused: {message}.{f' {_ROLE}' if ' cannot ' in message else ''}")
        raise ClusterUnreachableError(f"Kubernetes at {self._host} answered HTTP {code}: {message}")


def _status(body: str | bytes) -> Json:
    """Parse an error response. It is a `Status` object, or plain text for a path that Kubernetes does not know."""
    try:
        return dict(json.loads(body))
    except (ValueError, TypeError):
        return {"message": body}
