"""Running an operator as Airflow would, with no Airflow service. Nothing here knows the package's internals."""

import json
import os
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

from airflow.sdk.exceptions import TaskDeferred
from airflow.sdk.execution_time.context import OutletEventAccessors
from airflow.sdk.execution_time.xcom import XCom


def through_database(value):
    return json.loads(json.dumps(value))


class TaskInstance:
    """One try. `state` is its task state store, which outlives tries, and `folder` is where its DAG file would be."""

    def __init__(self, folder, run_id, state=(), **names):
        self.state, self.xcom = through_database(dict(state)), {}
        names = {"dag_id": "daily", "task_id": "task", "map_index": -1, "try_number": 1, "max_tries": 1, **names}
        self.context = {
            "ti": SimpleNamespace(**names, run_id=run_id, xcom_push=self._push),
            "dag": SimpleNamespace(fileloc=str(folder / "dag.py")),
            "dag_run": SimpleNamespace(logical_date=datetime(2030, 1, 1, tzinfo=UTC)),
            "ds": "2030-01-01",
            "task_state_store": SimpleNamespace(get=self.state.get, set=self._keep),
            "outlet_events": OutletEventAccessors(),
        }

    def _push(self, key, value, **where):
        self.xcom[key] = through_database(value)

    def _keep(self, key, value):
        self.state[key] = through_database(value)

    def running(self):
        return mock.patch.multiple(XCom, set=self._push, get_one=lambda key, **where: self.xcom.get(key))

    def execute(self, operator):
        with self.running():
            return operator.execute(self.context)

    def defer(self, operator):
        """What Airflow keeps of a task that defers."""
        try:
            result = self.execute(operator)
        except TaskDeferred as deferred:
            path, kwargs = deferred.trigger.serialize()
            return through_database({"trigger": path, "kwargs": kwargs, "method": deferred.method_name})
        raise AssertionError(f"The task did not defer, but returned {result}.")

    def resume(self, operator, method, event):
        with self.running():
            return getattr(operator, method)(self.context, event=through_database(event))


def connections(s3, ray):
    """The default connections, for as long as the returned context lasts."""
    aws = {"login": s3.access_key, "password": s3.secret_key}
    aws["extra"] = {"endpoint_url": s3.endpoint, "region_name": s3.region}
    return mock.patch.dict(
        os.environ,
        AIRFLOW_CONN_AWS_DEFAULT=json.dumps({"conn_type": "aws", **aws}),
        AIRFLOW_CONN_RAY_DEFAULT=json.dumps({"conn_type": "ray", "host": ray.url, "password": ray.token}),
    )


class _JobsAPI(BaseHTTPRequestHandler):
    def _reply(self, body):
        text = b"It does not exist." if body is None else json.dumps(body).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def _body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        status = self.server.ray.statuses.get(self.path.removeprefix("/api/jobs/"))
        self._reply(status and {"status": status})

    def do_PUT(self):
        self.server.ray.packages[self.path.rpartition("/")[2]] = self._body()
        self._reply({})

    def do_POST(self):
        if self.path.endswith("/stop"):
            self.server.ray.statuses[self.path.split("/")[-2]] = "STOPPED"
        else:
            request = json.loads(self._body())
            self.server.ray.requests.append(request)
            self.server.ray.overlaps += [job for job, status in self.server.ray.statuses.items() if status == "RUNNING"]
            self.server.ray.statuses[request["submission_id"]] = "RUNNING"
        self._reply({})

    def log_message(self, *arguments):
        pass


@contextmanager
def idle_ray():
    """A dashboard that notes the `packages` and `requests` it gets. Its jobs do nothing, and keep their `statuses`.

    `overlaps` has each job that still ran when another was submitted.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _JobsAPI) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.ray = SimpleNamespace(url=url, token=None, statuses={}, requests=[], overlaps=[], packages={})
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.ray
        finally:
            server.shutdown()
