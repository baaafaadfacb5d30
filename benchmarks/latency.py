"""From a job's end, by Ray's record, to its deferred task's end, by Airflow's."""

import json
import statistics
import time
from datetime import datetime

from airflow_provider_rayxla.local import stack
from benchmarks.harness import report

LENGTHS = (2, 12, 22, 32, 42, 52)
DAGS = ("latency_ours", "latency_astro")


def astro_connection(ray):
    """For a variable: on Airflow 3.3 its trigger does not find a connection in the database."""
    extra = {"address": ray.url, "headers": json.dumps({"Authorization": f"Bearer {ray.token}"})}
    return json.dumps({"conn_type": "ray", "extra": extra})


def run(bench):
    delays = {dag: [] for dag in DAGS}
    with bench.cluster() as ray, bench.airflow(AIRFLOW_CONN_ASTRO=astro_connection(ray)) as airflow:
        stack.add_connections(airflow, bench.s3, ray)

        def start(dag, command):
            key = dag, airflow.trigger(dag, {"command": command}), "job"
            # One after another, since tasks that start together would queue for the cores.
            wait(key, "deferred", "success")
            return key, command

        def wait(key, *states):
            while (task := airflow.task_instance(*key))["state"] not in states:
                assert task["state"] != "failed", airflow.task_log(*key)
                time.sleep(1)
            return task

        for number in range(bench.rounds):
            started = [start(dag, f"sleep {length} # {dag} {number}") for length in LENGTHS[::-1] for dag in DAGS]
            ended = [datetime.fromisoformat(wait(key, "success")["end_date"]).timestamp() for key, _ in started]
            jobs = {job["entrypoint"]: job["end_time"] / 1000 for job in ray.api.get("/api/jobs/").json()}
            for ((dag, *_), command), at in zip(started, ended, strict=True):
                delays[dag].append(at - jobs[command])
    ours, theirs = delays.values()
    report("Job's end to task's end", ours, theirs, "at most 5 s")
    report("The same, means", [statistics.mean(ours)], [statistics.mean(theirs)], "at most 0.2")
    report(f"The same, jobs of {LENGTHS[0]} s", ours[len(LENGTHS) - 1 :: len(LENGTHS)], None, "at most 5 s")
