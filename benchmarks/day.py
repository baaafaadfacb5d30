"""The README's DAG on its second day, through a real Airflow: from the trigger to the predictions."""

import json
import shutil
import time
from datetime import datetime

from airflow_provider_rayxla.local import stack
from benchmarks.cache import FILES, source_file, upload_source
from benchmarks.harness import report

SOURCE, NEW_ROWS = "s3://raw/day/known", "s3://raw/day/new.parquet"


def _seconds(text):
    return datetime.fromisoformat(text).timestamp()


def _run(airflow, dag, **conf):
    """The seconds of the whole run and of each task."""
    began, run_id = time.time(), airflow.trigger(dag, conf)
    while (state := airflow.run_state(dag, run_id)) not in ("success", "failed"):
        time.sleep(2)
    tasks = airflow.task_instances(dag, run_id)
    assert state == "success", [airflow.task_log(dag, run_id, t["task_id"]) for t in tasks if t["state"] == "failed"]
    at = {task["task_id"]: (_seconds(task["start_date"]), _seconds(task["end_date"])) for task in tasks}
    return {"whole": at["predict"][1] - began} | {task: end - start for task, (start, end) in at.items()}


def run(bench):
    upload_source(bench, SOURCE)
    store, ours, theirs = bench.new_store(), [], []
    settings = {"AIRFLOW__RAYXLA__STORE": store, "SCRIPT_VARIABLES": json.dumps(bench.script_variables)}
    # Two logical CPUs hold the workers, and Ray Data needs others beside them.
    with bench.cluster(cpus=4, object_store_bytes=6 << 30) as ray, bench.airflow(**settings) as airflow:
        stack.add_connections(airflow, bench.s3, ray)
        bench.storage.write(NEW_ROWS, source_file(0))
        _run(airflow, "day_ours", epochs=1, steps=1)
        for day in range(bench.rounds):
            bench.storage.write(f"{SOURCE}/new-{day}.parquet", source_file(FILES + 2 * day))
            bench.storage.write(NEW_ROWS, source_file(FILES + 2 * day + 1))
            theirs.append(_run(airflow, "day_by_hand", folder=(folder := bench.new_store())))
            bench.remove(folder)
            # As on nodes that were started for today's run.
            shutil.rmtree(bench.folder / "node", ignore_errors=True)
            ours.append(_run(airflow, "day_ours", epochs=2, steps=-1))
    for part in ours[0]:
        by_hand = [times[part] for times in theirs if part in times]
        report(
            f"The second day, {part}", [t[part] for t in ours], by_hand, "at most 0.3" if part == "whole" else "none"
        )
    for prefix in (SOURCE, store):
        bench.remove(prefix)
