"""One evaluation of two models with intervals and 20 slices, against two evaluations with neither."""

import io

import numpy as np
import pandas as pd

from benchmarks.harness import report, timed

ROWS, FEATURES, SLICES = 200_000, 16, 20


def rows_file(rows, seed, slices=SLICES):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, FEATURES)).astype(np.float32)
    frame = pd.DataFrame({"x": list(x), "y": (x[:, 0] + random.normal(size=rows) > 0).astype(np.int64)})
    frame.assign(region=random.integers(slices, size=rows)).to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def run(bench):
    from airflow_provider_rayxla import RayPreprocessOperator, RayXLAEvaluateOperator, RayXLATrainOperator

    store, source = bench.new_store(), {split: f"s3://raw/evaluation/{split}.parquet" for split in ("train", "test")}
    for seed, (split, rows) in enumerate({"train": 4096, "test": ROWS}.items()):
        bench.storage.write(source[split], rows_file(rows, seed))
    with bench.cluster():
        shared = {"store": store, "dataset": bench.operator(RayPreprocessOperator, store=store, source=source)}
        training = {"model": "models:Classifier", "global_batch_size": 256, "trainer_kwargs": {"max_epochs": 1}}
        new, old = (bench.operator(RayXLATrainOperator, device="cpu", seed=n, **training, **shared) for n in (0, 1))

        def evaluate(checkpoint, device, **more):
            return timed(bench.operator, RayXLAEvaluateOperator, checkpoint=checkpoint, device=device, **more, **shared)

        for device in ("cpu", "xla-cpu"):
            one_job, two_jobs = [], []
            for _ in range(bench.rounds):
                one_job.append(evaluate(new, device, baseline=old, slice_by="region"))
                two_jobs.append(sum(evaluate(model, device, intervals=False) for model in (new, old)))
            report(f"Two models with intervals and slices, on {device}", one_job, two_jobs, "at most 1")
