"""Time per step of a real job, with logging, progress and the feed, against a bare torch-xla loop."""

import json

from airflow_provider_rayxla.store.root import Store
from benchmarks.feed import floats, publish
from benchmarks.harness import report

MODEL = {"width": 1024, "depth": 3}
BATCH, WARM_UP, STEPS = 256, 60, 400


def milliseconds(ended):
    return 1000 * (ended[-1] - ended[WARM_UP]) / (len(ended) - 1 - WARM_UP)


def run(bench):
    from airflow_provider_rayxla import RayXLATrainOperator

    store, file = Store(bench.storage, bench.new_store()), bench.folder / "step-times"
    arguments = {
        "store": store.root,
        "dataset": publish(store, train=floats(1)).uri,
        "model": "models:Regression",
        "model_kwargs": {**MODEL, "times": str(file)},
        "global_batch_size": BATCH,
        "trainer_kwargs": {"max_steps": STEPS},
    }
    ours, theirs = [], []
    with bench.cluster():
        for _ in range(bench.rounds):
            # The baseline is a job of the same cluster, which nothing polls before its steps are done.
            bench.script("bare_loop.py", json.dumps(MODEL), BATCH, STEPS, file, unwatched_until=file.exists)
            theirs.append(milliseconds(json.loads(file.read_text())))
            # Ours is watched as often as a task watches a young job.
            with bench.polling_every(1):
                bench.operator(RayXLATrainOperator, device="xla-cpu", **arguments)
            ours.append(milliseconds(json.loads(file.read_text())))
            file.unlink()
    report("Time per step", ours, theirs, "at most 1.05", unit="ms")
