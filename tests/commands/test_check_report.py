"""What `rayxla check` concludes and prints, for jobs that are played here."""

import itertools
import json
from types import SimpleNamespace

import pytest

from airflow_provider_rayxla import errors
from airflow_provider_rayxla.commands import check, check_jobs, cli
from airflow_provider_rayxla.commands.check_report import Report
from airflow_provider_rayxla.jobs.address import Dashboard
from airflow_provider_rayxla.protocol.check import ON_PURPOSE, STEPS, Findings, Node
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from tests.support.simulation import throw

PLANTED = errors.UserCodeError(f"RuntimeError: {ON_PURPOSE}", rank=1)
BEFORE_THE_ERROR = STEPS[: STEPS.index("fail")]
HANGS = object()


class PlayedJobs:
    """Stands for Ray and for the jobs on it. Each ends as the next of `endings` says."""

    client = SimpleNamespace(dashboard=Dashboard("http://127.0.0.1:1", "ray-token"), ray_version=lambda: "2.61.0")

    def __init__(self, root):
        self.store, self.endings, self.stops, self.stop_error = Store(Storage(), str(root)), [], 0, None

    def open(self, watch, log):
        self.job_id = watch.job_id
        return self

    def submit(self, request, archives):
        self.ending, passed = self.endings.pop(0)
        scratch = self.store.read(self.store.uri("jobs", self.job_id, "spec.json"), "spec")["params"]["scratch"]
        self.store.write(f"{scratch}/findings.json", "findings", to_json(Findings(passed=dict.fromkeys(passed, ""))))
        self.store.storage.write(f"{scratch}/raised", b"")

    def poll(self):
        return None if self.ending is HANGS else "ended"

    def delay(self):
        return 0

    def conclude(self, outcome):
        if self.ending:
            raise self.ending

    def stop(self, reason, seconds):
        self.stops += 1
        if self.stop_error:
            raise self.stop_error


@pytest.fixture
def played(tmp_path, monkeypatch, capsys):
    jobs = PlayedJobs(tmp_path)
    monkeypatch.setattr(check_jobs, "open_job", jobs.open)
    monkeypatch.setattr(check_jobs, "Watcher", lambda *args: jobs)
    monkeypatch.setattr(check.signal, "signal", lambda *args: None)
    monkeypatch.setattr(check, "time", SimpleNamespace(monotonic=itertools.count(step=10).__next__))

    def run(*endings, arguments=()):
        jobs.endings = list(endings)
        given = ["--device", "cpu", "--num-workers", "2", "--store", str(tmp_path), "--aws-conn-id", "None"]
        code = check.main(cli._parser().parse_args(["check", *given, *arguments]))
        return code, capsys.readouterr().out

    jobs.run, jobs.left = run, lambda: list(tmp_path.glob("jobs/*"))
    return jobs


def test_it_passes_after_the_planted_error_and_a_resume(played):
    code, output = played.run((PLANTED, BEFORE_THE_ERROR), (None, [*BEFORE_THE_ERROR, "resume"]))

    assert (code, output.splitlines()[-1], played.stops, played.left()) == (0, "PASS", 2, [])


def test_a_step_that_no_job_confirmed_is_no_pass(played):
    code, output = played.run((PLANTED, BEFORE_THE_ERROR), (None, BEFORE_THE_ERROR))

    assert (code, output.splitlines()[-1]) == (1, "FAIL: The check did not finish.")


@pytest.mark.parametrize(
    ("ending", "code", "verdict"),
    [
        (None, 1, "JobFailedError: Rank 1 was to raise an error, but its job succeeded."),
        (errors.WorkerLostError("A worker died.", rank=0), 1, "WorkerLostError: [rank 0] A worker died."),
        (errors.UserCodeError("Another.", rank=1), 1, "UserCodeError: [rank 1] Another."),
        (errors.UserCodeError(ON_PURPOSE, rank=0), 1, f"UserCodeError: [rank 0] {ON_PURPOSE}"),
        (HANGS, 1, "StallError: Rank 1 raised an error, and 180 s later its job had not ended."),
        (KeyboardInterrupt(), 130, "JobStoppedError: The check was interrupted."),
    ],
)
def test_any_other_end_of_the_first_job_fails_and_is_cleaned_up(played, ending, code, verdict):
    found, output = played.run((ending, BEFORE_THE_ERROR))

    assert (found, output.splitlines()[-1]) == (code, f"FAIL: {verdict}")
    assert "operations ok       \nfail       FAILED\nresume     not run\nclean up   ok " in output
    assert (played.stops, played.left()) == (1, [])


def test_a_job_that_may_still_run_keeps_its_files(played):
    played.stop_error = errors.ClusterUnreachableError("2 of its actors still run.")

    code, output = played.run((PLANTED, BEFORE_THE_ERROR))

    [folder] = played.left()
    assert code == 1
    assert f"clean up   FAILED   2 of its actors still run. Remove jobs/{folder.name}* from the store" in output


def test_files_that_may_not_be_deleted_are_named_and_the_cluster_still_passes(played, monkeypatch):
    monkeypatch.setattr(Storage, "delete", lambda *args: throw(errors.StoreAccessError("Access denied.")))

    code, output = played.run((PLANTED, BEFORE_THE_ERROR), (None, [*BEFORE_THE_ERROR, "resume"]))

    assert code == 0
    assert f"WARNING: Remove jobs/{min(played.left()).name}* from the store once no job runs. Access denied." in output


def test_no_secret_is_printed(played):
    environment = json.dumps({"env_vars": {"HF_TOKEN": "hf/secret", "LEVEL": "visible"}})
    quoted = "hf/secret hf%2Fsecret ray-token https://me:password@index.example/simple visible"
    error = errors.JobFailedError(f"Could not install: {quoted}", traceback=quoted)

    _, output = played.run((error, []), arguments=["--runtime-env", environment])

    assert output.count("*** *** *** https://***@index.example/simple visible") == 3


def test_the_report_has_the_shape_and_each_nodes_versions_and_store():
    versions = {"ray": "2.61.0", "lightning": "2.7.0", "torch-xla": None, "torch-neuronx": None}
    nodes = {
        "b": Node("b", "10.0.0.3", versions, "4 TPU", [1], "FAILED, it is not shared with the head"),
        "a": Node("a", "10.0.0.2", versions, "4 TPU", [0], "can be written and read"),
    }
    findings = Findings(Node("h", "10.0.0.1", {"ray": "2.61.0", "torch-xla": None}, "2 CPU"), nodes, {"start": "Up."})
    shape = Shape("tpu", 2, 4, "fsdp", scaling_kwargs={"topology": "2x4"})

    lines = str(Report({}, shape, findings, errors.StoreAccessError("No store."))).splitlines()

    assert lines[3:16] == [
        'Workers: 2 tpu worker(s) of 4 device(s), fsdp, scaling_kwargs {"topology": "2x4"}',
        "Head 10.0.0.1: 2 CPU",
        "  versions: ray 2.61.0",
        "Node 10.0.0.2: 4 TPU; rank 0",
        "  versions: ray 2.61.0, lightning 2.7.0 (tested: 2.6.6), torch-xla MISSING",
        "  store: can be written and read",
        "Node 10.0.0.3: 4 TPU; rank 1",
        "  versions: as above",
        "  store: FAILED, it is not shared with the head",
        "",
        "start      ok       Up.",
        "store      FAILED",
        "train      not run",
    ]
