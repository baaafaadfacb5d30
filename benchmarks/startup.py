"""From submitting a job with two workers, a small dataset and validation to the end of its first training step."""

import json
import shutil
import time

from airflow_provider_rayxla.store.root import Store
from benchmarks.feed import floats, publish
from benchmarks.harness import report

BATCH, ROWS = 256, 10_000


def run(bench):
    from airflow_provider_rayxla import RayXLATrainOperator

    file = bench.folder / "times"

    def first_step(start, *args, **kwargs):
        began = time.time()
        start(*args, **kwargs)
        return json.loads(file.read_text())[0] - began

    arguments = {"model": "models:Regression", "model_kwargs": {"times": str(file)}, "trainer_kwargs": {"max_steps": 2}}
    store = Store(bench.storage, bench.new_store())
    dataset = publish(store, train=floats(1, ROWS), val=floats(1, ROWS // 10, seed=1))
    arguments |= {
        "device": "xla-cpu",
        "num_workers": 2,
        "store": store.root,
        "dataset": dataset.uri,
        "global_batch_size": BATCH,
    }
    files = json.dumps({split: dataset.files(split) for split in dataset.splits})
    ours, in_memory, with_ray_data = [], [], []
    with bench.cluster():
        for _ in range(bench.rounds):
            in_memory.append(first_step(bench.script, "start_in_memory.py", file, ROWS, BATCH))
            with_ray_data.append(first_step(bench.script, "start_by_hand.py", file, files, BATCH))
            shutil.rmtree(bench.folder / "node", ignore_errors=True)
            ours.append(first_step(bench.operator, RayXLATrainOperator, **arguments))
    report("Submit to first step, against rows in memory", ours, in_memory, "at most 0.7")
    report("The same, against Ray Data", ours, with_ray_data, "at most 0.6")
