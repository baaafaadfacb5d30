"""Ray's dashboard as an httpx transport, with jobs that do what a test tells them, over a network that fails."""

import json
import re
import shlex
from dataclasses import dataclass

import httpx
import pytest

from tests.support.proxy import CUT, HANG, LOSE_REPLY

URL, TOKEN = "http://127.0.0.1:1", "the-cluster-token"
RESOURCES = {"CPU": 8}


@dataclass
class FakeJob:
    """`stops_in`: the seconds from Ray's stop to the job's end. Its actors follow in `actors_go_in` more."""

    job_id: str
    request: dict
    status: str = "RUNNING"
    message: str = ""
    driver_exit_code: int | None = None
    error_type: str | None = None
    output: str = ""
    stopping: bool = False
    stops_in: float = 1
    actors: int = 0
    actors_go_in: float = 0
    deleted: bool = False

    @property
    def alive(self):
        return self.status in ("PENDING", "RUNNING") or self.actors > 0

    def end(self, status, exit_code=None, message="", error_type=None):
        self.status, self.driver_exit_code, self.message, self.error_type = status, exit_code, message, error_type


class FakeDashboard(httpx.BaseTransport):
    """`fault` is as in `Proxy`. `on_submit` is called with each job that is not a helper's.

    It fails the test that starts a job beside another, so a test has one task.
    """

    def __init__(self, clock):
        self.clock, self.jobs, self.helpers, self.packages = clock, {}, {}, set()
        self.requests, self.bytes_sent = [], 0
        self.on_submit, self.token, self.fault_headers = lambda job: None, TOKEN, {}
        self.heal()

    def heal(self):
        self.fault = lambda method, path: None

    def fail(self, fault, method=None, containing="", seconds=None):
        """Give `fault` to the requests that match, for `seconds` or for good."""
        self.fault = lambda asked, path: fault if method in (None, asked) and containing in path else None
        if seconds is not None:
            self.clock.after(seconds, self.heal)

    def add(self, job_id, **fields):
        return self.jobs.setdefault(job_id, FakeJob(job_id, {}, **fields))

    def statuses(self):
        return [job.status for job in self.jobs.values()]

    def handle_request(self, request):
        method, path = request.method, request.url.path
        self.requests.append((method, path))
        fault = self.fault(method, path)
        if isinstance(fault, int):
            return httpx.Response(fault, text="the gateway says no", headers=self.fault_headers)
        if fault == CUT:
            raise httpx.ConnectError("cut")
        if fault == HANG:
            self.clock.sleep(request.extensions["timeout"]["read"])
            raise httpx.ReadTimeout("timed out")
        response = self._answer(request) if request.headers.get("Authorization") == f"Bearer {self.token}" else None
        if fault == LOSE_REPLY:
            raise httpx.RemoteProtocolError("the reply was lost")
        return response or httpx.Response(403, text="Forbidden")

    def _answer(self, request):
        method, path, query = request.method, request.url.path, request.url.params
        if (method, path) == ("POST", "/api/jobs/"):
            return self._submit(json.loads(request.read()))
        if found := re.fullmatch(r"/api/jobs/([^/]+)(/stop)?", path):
            job = (self.jobs | self.helpers).get(found[1])
            if job is None or job.deleted:
                return _absent(f"Job {found[1]}")
            return self._stop(job) if found[2] else _delete(job) if method == "DELETE" else _describe(job)
        if found := re.fullmatch(r"/api/packages/gcs/(.+)", path):
            if method == "PUT":
                self.packages.add(found[1])
            return httpx.Response(200) if found[1] in self.packages else _absent("Package")
        if path == "/api/v0/logs/file":
            job = self.jobs[query["filename"].removeprefix("job-driver-").removesuffix(".log")]
            return httpx.Response(200, content=self._send(job.output.splitlines(True)[-int(query["lines"]) :]))
        if path == "/api/v0/actors":
            job = self.jobs[query.get_list("filter_values")[0].removeprefix("driver-of-")]
            return _listing([{"is_detached": True}] + [{"is_detached": False}] * job.actors)
        assert path == "/api/v0/nodes", path
        return _listing([{"state": state, "resources_total": RESOURCES} for state in ("ALIVE", "DEAD")])

    def _send(self, lines):
        for line in lines:
            self.bytes_sent += len(line)
            yield line.encode()

    def _submit(self, request):
        job = FakeJob(request["submission_id"], request)
        if job.job_id in self.jobs | self.helpers:
            return httpx.Response(500, text=f"Job with submission_id {job.job_id} already exists.")
        if "cancels" in request.get("metadata", {}):
            self.helpers[job.job_id] = job
            self.clock.after(2, lambda: self.jobs[shlex.split(request["entrypoint"])[-1]].end("FAILED"))
            return httpx.Response(200, json={})
        if others := [other.job_id for other in self.jobs.values() if other.alive]:
            pytest.fail(f"{job.job_id} was submitted while {others} still ran.")
        if missing := set(re.findall(r'gcs://([^"]+)', json.dumps(request))) - self.packages:
            pytest.fail(f"{job.job_id} was submitted without {missing}.")
        if request.get("entrypoint_num_gpus") or request.get("entrypoint_resources"):
            job.status = "PENDING"
        self.jobs[job.job_id] = job
        self.on_submit(job)
        return httpx.Response(200, json={})

    def _stop(self, job):
        # As in Ray, a pending job has nobody to hear it.
        if job.status == "RUNNING" and not job.stopping:
            job.stopping = True
            self.clock.after(job.stops_in, lambda: job.status == "RUNNING" and job.end("STOPPED"))
            self.clock.after(job.stops_in + job.actors_go_in, lambda: setattr(job, "actors", 0))
        return httpx.Response(200, json={"stopped": True})


def _describe(job):
    body = {name: getattr(job, name) for name in ("status", "message", "driver_exit_code", "error_type")}
    placed = {} if job.status == "PENDING" else {"driver_node_id": "node", "job_id": f"driver-of-{job.job_id}"}
    return httpx.Response(200, json=body | placed | {"runtime_env": job.request.get("runtime_env")})


def _delete(job):
    job.deleted = job.status not in ("PENDING", "RUNNING")
    return httpx.Response(200, json={"deleted": True}) if job.deleted else httpx.Response(500, text="non-terminal")


def _absent(what):
    return httpx.Response(404, text=f"{what} does not exist")


def _listing(items):
    return httpx.Response(200, json={"data": {"result": {"result": items}}})
