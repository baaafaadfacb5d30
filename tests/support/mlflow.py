"""A real MLflow server on loopback, with SQLite, which serves its own artifacts."""

import sys
from contextlib import contextmanager

import httpx

from airflow_provider_rayxla.local.isolation import LOOPBACK, free_port, isolated_env
from airflow_provider_rayxla.local.process import Process
from tests.support.interpreters import LIBRARIES
from tests.support.waiting import wait_for


@contextmanager
def mlflow_command(folder, *arguments, **variables):
    """Run a command of MLflow's that serves HTTP, and give its URL once it answers."""
    port = free_port()
    url, command = f"http://{LOOPBACK}:{port}", [*arguments, "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    environment = {**isolated_env(folder), "PYTHONPATH": str(LIBRARIES), **variables}
    process = Process("mlflow", [sys.executable, "-m", "mlflow", *command], env=environment, folder=folder)

    def answers():
        assert process.status is None, process.log_tail()
        try:
            return httpx.get(f"{url}/health").is_success
        except httpx.HTTPError:
            return False

    try:
        wait_for(answers, "MLflow to answer", 240)
        yield url
    finally:
        process.kill()


def mlflow_server(folder):
    places = "--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", str(folder / "files")
    return mlflow_command(folder, "server", *places, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


class Api:
    """Reads what a server holds, without the product's client."""

    def __init__(self, url):
        self.url = url

    def get(self, path, /, **query):
        return httpx.get(f"{self.url}/api/2.0/mlflow/{path}", params=query, timeout=60).json()

    def post(self, path, **body):
        return httpx.post(f"{self.url}/api/2.0/mlflow/{path}", json=body, timeout=60).json()

    def runs(self, experiment):
        """Oldest first. Each has its `info`, and its metrics, params and tags as dicts."""
        found = self.get("experiments/get-by-name", experiment_name=experiment).get("experiment")
        runs = self.post("runs/search", experiment_ids=[found["experiment_id"]]).get("runs", []) if found else []
        kinds = ("metrics", "params", "tags")
        return [
            {**run, **run["info"], **{k: {e["key"]: e["value"] for e in run["data"].get(k, [])} for k in kinds}}
            for run in runs[::-1]
        ]

    def steps(self, run, name):
        found = self.get("metrics/get-history", run_id=run["run_id"], metric_key=name, max_results=10_000)
        return sorted(point["step"] for point in found.get("metrics", []))

    def files(self, run, folder=""):
        return [one["path"] for one in self.get("artifacts/list", run_id=run["run_id"], path=folder).get("files", [])]

    def versions(self, model):
        return self.get("model-versions/search", filter=f"name = '{model}'").get("model_versions", [])

    def version_of(self, model, alias="production"):
        return self.get("registered-models/alias", name=model, alias=alias).get("model_version", {}).get("version")
