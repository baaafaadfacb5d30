"""From submitting a job with two workers to the end of its first training step."""

import json
import time

from benchmarks.harness import report


def run(bench):
    from airflow_provider_rayxla import RayXLATrainOperator

    file = bench.folder / "times"

    def first_step(start, *args, **kwargs):
        began = time.time()
        start(*args, **kwargs)
        return json.loads(file.read_text())[0] - began

    arguments = {"model": "models:Tiny", "model_kwargs": {"times": str(file)}, "trainer_kwargs": {"max_steps": 2}}
    arguments |= {"device": "xla-cpu", "num_workers": 2, "store": bench.new_store()}
    ours, theirs = [], []
    with bench.cluster():
        for _ in range(bench.rounds):
            theirs.append(first_step(bench.script, "start_by_hand.py", file))
            ours.append(first_step(bench.operator, RayXLATrainOperator, **arguments))
    report("Submit to first step", ours, theirs, "at most 0.8")
