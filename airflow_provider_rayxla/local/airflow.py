"""A local Airflow with all its real components, driven through its REST API."""

import base64
import json
import secrets
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from airflow_provider_rayxla.local.isolation import LOOPBACK, free_port, hostname, http_client, isolated_env, try_get
from airflow_provider_rayxla.local.process import Service, ServiceError
from airflow_provider_rayxla.local.task_logs import LogRecord, read_attempt

# The log servers of the scheduler and the triggerer listen on every address, and cannot be told otherwise.
_COMPONENTS = {
    "api-server": [],
    "scheduler": ["--skip-serve-logs"],
    "dag-processor": [],
    "triggerer": ["--skip-serve-logs"],
}

_TUNING = {
    "CORE__PARALLELISM": 8,
    "CORE__DAGBAG_IMPORT_TIMEOUT": 120,
    "CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": 0,
    # New and edited files are noticed within seconds; unchanged ones are left alone.
    "DAG_PROCESSOR__REFRESH_INTERVAL": 5,
    "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 3600,
    "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": 150,
    "DAG_PROCESSOR__PRINT_STATS_INTERVAL": 0,
    "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": 0.5,
    # A running task learns from its heartbeat's reply that it was cleared or marked.
    "WORKERS__MIN_HEARTBEAT_INTERVAL": 2,
    # A busy machine is slow to answer, which is no reason to end a task.
    "WORKERS__EXECUTION_API_TIMEOUT": 30,
    "WORKERS__MAX_FAILED_HEARTBEATS": 15,
    # How soon the work of a killed component is taken up again.
    "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": 30,
    "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": 3,
    "SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": 5,
    "SCHEDULER__TRIGGER_TIMEOUT_CHECK_INTERVAL": 3,
    "TRIGGERER__JOB_HEARTBEAT_SEC": 2,
    "TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": 10,
}


class AirflowInstance(Service):
    """The API server, a scheduler with the LocalExecutor, the DAG processor and a triggerer, by default on SQLite.

    Runs start only when triggered, never from a schedule or an asset. `env` overrides that and any other setting.
    `viewers` are more users, with the same password and the right to read only.
    """

    username = "admin"

    def __init__(
        self,
        folder: str | Path,
        dags_folder: str | Path,
        *,
        env: Mapping[str, str] | None = None,
        path_prefix: str = "",
        viewers: Sequence[str] = (),
        python: str | Path = sys.executable,
    ) -> None:
        super().__init__(folder)
        self.dags_folder = Path(dags_folder).resolve()
        self.python = python
        self.password = secrets.token_hex(8)
        port = free_port()
        self.url = f"http://{LOOPBACK}:{port}{path_prefix}"
        self.api = http_client(f"{self.url}/api/v2")
        self._passwords_file = self.folder / "passwords.json"
        self._roles = {self.username: "admin", **dict.fromkeys(viewers, "viewer")}
        settings = {
            "CORE__DAGS_FOLDER": self.dags_folder,
            "CORE__LOAD_EXAMPLES": False,
            "CORE__HOSTNAME_CALLABLE": f"{hostname.__module__}.{hostname.__name__}",
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(f"{name}:{role}" for name, role in self._roles.items()),
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": self._passwords_file,
            "CORE__FERNET_KEY": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.folder}/airflow.db?timeout=60",
            "API__HOST": LOOPBACK,
            "API__PORT": port,
            "API__BASE_URL": self.url,
            "API__SECRET_KEY": secrets.token_hex(32),
            "API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "SCHEDULER__USE_JOB_SCHEDULE": False,
            "DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": self.folder / "bundles",
            "LOGGING__COLORED_CONSOLE_LOG": False,
            # The UI asks these ports for a running task's log, and the default ones may be another Airflow's.
            "LOGGING__WORKER_LOG_SERVER_PORT": free_port(),
            "LOGGING__TRIGGER_LOG_SERVER_PORT": free_port(),
            **_TUNING,
        }
        self.env = {
            **isolated_env(self.folder, python),
            "AIRFLOW_HOME": str(self.folder),
            **{f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
            **(env or {}),
        }

    def launch(self) -> None:
        self._passwords_file.write_text(json.dumps(dict.fromkeys(self._roles, self.password)))
        self._spawn_command("migrate", "db", "migrate")

    def wait_until_ready(self) -> None:
        migration = self._processes["migrate"]
        if migration.wait():
            raise migration.exit_error()
        self._kill("migrate")
        self._add_users()
        self._start_components(*_COMPONENTS)
        login = {"username": self.username, "password": self.password}
        token = self._request("POST", f"{self.url}/auth/token", json=login)["access_token"]
        self.api.headers["Authorization"] = f"Bearer {token}"

    def _add_users(self) -> None:
        """Create the users, for an auth manager that keeps them in the database. The simple one reads its settings."""

    def kill(self, component: str) -> None:
        """Send SIGKILL to a component and its children, which for the scheduler include the running tasks."""
        self._kill(_checked(component))

    def start_component(self, component: str) -> None:
        """Start a killed component again, and return once it is healthy."""
        self._start_components(_checked(component))

    def add_connection(self, conn_id: str, **fields: Any) -> None:
        """Store a connection in the database, in place of any with that id. `extra` may be a dict."""
        if isinstance(fields.get("extra"), Mapping):
            fields["extra"] = json.dumps(fields["extra"])
        self.api.delete(f"/connections/{conn_id}")
        self._request("POST", "/connections", json={"connection_id": conn_id, **fields})

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None, run_id: str | None = None) -> str:
        """Wait until the DAG is parsed, unpause it, start a run and return the run's id."""
        self._wait(lambda: self._is_parsed(dag_id), f"a DAG named {dag_id!r} in {self.dags_folder}", timeout=120)
        self._request("PATCH", f"/dags/{dag_id}", json={"is_paused": False})
        body = {"dag_run_id": run_id or f"run_{secrets.token_hex(4)}", "conf": conf or {}, "logical_date": None}
        return str(self._request("POST", f"/dags/{dag_id}/dagRuns", json=body)["dag_run_id"])

    def run_state(self, dag_id: str, run_id: str) -> str:
        return str(self._request("GET", _run_path(dag_id, run_id))["state"])

    def task_instances(self, dag_id: str, run_id: str) -> list[dict[str, Any]]:
        """The run's task instances, as the REST API describes them."""
        found: list[dict[str, Any]] = []
        while True:
            page = self._request("GET", f"{_run_path(dag_id, run_id)}/taskInstances", params={"offset": len(found)})
            found += page["task_instances"]
            if not page["task_instances"] or len(found) >= page["total_entries"]:
                return found

    def task_instance(self, dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> dict[str, Any]:
        path = _task_path(dag_id, run_id, task_id)
        return dict(self._request("GET", path if map_index < 0 else f"{path}/{map_index}"))

    def task_log_records(
        self, dag_id: str, run_id: str, task_id: str, try_number: int | None = None, map_index: int = -1
    ) -> list[LogRecord]:
        """What one try (by default the latest) and its triggers have logged so far."""
        if try_number is None:
            try_number = self.task_instance(dag_id, run_id, task_id, map_index)["try_number"]
        folder = self.folder / "logs" / f"dag_id={dag_id}" / f"run_id={run_id}" / f"task_id={task_id}"
        return read_attempt(folder if map_index < 0 else folder / f"map_index={map_index}", try_number)

    def task_log(
        self, dag_id: str, run_id: str, task_id: str, try_number: int | None = None, map_index: int = -1
    ) -> str:
        """The same as `task_log_records`, as text."""
        return "\n".join(map(str, self.task_log_records(dag_id, run_id, task_id, try_number, map_index)))

    def xcom(self, dag_id: str, run_id: str, task_id: str, key: str = "return_value", map_index: int = -1) -> Any:
        """The value that a task pushed, or None if there is none."""
        path = f"{_task_path(dag_id, run_id, task_id)}/xcomEntries/{quote(key, safe='')}"
        entry = self._request("GET", path, missing_ok=True, params={"map_index": map_index})
        return entry["value"] if entry else None

    def clear(self, dag_id: str, run_id: str, task_id: str) -> None:
        """Clear one task, whatever its state, and none downstream of it."""
        body = {"dag_run_id": run_id, "task_ids": [task_id], "dry_run": False, "only_failed": False}
        self._request("POST", f"/dags/{dag_id}/clearTaskInstances", json=body)

    def mark(self, dag_id: str, run_id: str, task_id: str, state: str) -> None:
        """Mark a task as `success`, `failed` or `skipped`."""
        self._request("PATCH", _task_path(dag_id, run_id, task_id), json={"new_state": state})

    def _spawn_command(self, name: str, *arguments: str) -> None:
        self._spawn(name, [self.python, "-P", "-m", "airflow", *arguments], self.env)

    def _start_components(self, *components: str) -> None:
        since = datetime.now(UTC)
        for component in components:
            self._spawn_command(component, component, *_COMPONENTS[component])

        def healthy() -> bool:
            health = try_get(self.api, "/monitor/health")
            # The status alone would not do: a killed component counts as healthy until its heartbeat is old.
            beating = [name.replace("-", "_") for name in components if name != "api-server"]
            beats = (health[name][f"latest_{name}_heartbeat"] for name in beating)
            return bool(health) and all(beat and datetime.fromisoformat(beat) > since for beat in beats)

        self._wait(healthy, f"Airflow's {', '.join(components)} to be healthy")

    def _is_parsed(self, dag_id: str) -> bool:
        dag = self._request("GET", f"/dags/{dag_id}", missing_ok=True)
        if dag and not dag["is_stale"]:
            return True
        for error in self._request("GET", "/importErrors")["import_errors"]:
            # A file that fails to import has no DAG ids, so match it by its name or text. Other DAGs' broken files are
            # ignored.
            file = self.dags_folder / error["filename"]
            if file.stem == dag_id or (file.is_file() and dag_id in file.read_text(errors="replace")):
                raise ServiceError(f"Airflow cannot import {file}:\n{error['stack_trace']}")
        return False

    def _request(self, method: str, path: str, *, missing_ok: bool = False, **arguments: Any) -> Any:
        self.check()
        response = self.api.request(method, path, **arguments)
        if missing_ok and response.status_code == 404:
            return None
        if response.is_error:
            raise ServiceError(f"Airflow answered {method} {path} with {response.status_code}: {response.text}")
        return response.json()


def _checked(component: str) -> str:
    if component not in _COMPONENTS:
        raise ValueError(f"Airflow has no component {component!r}; choose from {', '.join(_COMPONENTS)}.")
    return component


def _run_path(dag_id: str, run_id: str) -> str:
    return f"/dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"


def _task_path(dag_id: str, run_id: str, task_id: str) -> str:
    return f"{_run_path(dag_id, run_id)}/taskInstances/{task_id}"
