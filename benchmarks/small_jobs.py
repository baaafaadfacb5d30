"""An evaluation and a prediction of 1,000 rows on one worker, against a process that only loads the checkpoint."""

from airflow_provider_rayxla.devices.base import NOT_A_TPU
from benchmarks.evaluation import rows_file
from benchmarks.harness import report, timed

ROWS = 1000


def run(bench):
    from airflow_provider_rayxla import (
        RayPreprocessOperator,
        RayXLAEvaluateOperator,
        RayXLAPredictOperator,
        RayXLATrainOperator,
    )

    store, source = bench.new_store(), {split: f"s3://raw/small/{split}.parquet" for split in ("train", "test")}
    for seed, uri in enumerate(source.values()):
        bench.storage.write(uri, rows_file(ROWS, seed))
    bare, evaluations, predictions = [], [], []
    with bench.cluster():
        dataset = bench.operator(RayPreprocessOperator, store=store, source=source)
        shared = {"store": store, "device": "cpu"}
        training = {"model": "models:Classifier", "global_batch_size": 256, "trainer_kwargs": {"max_epochs": 1}}
        shared["checkpoint"] = bench.operator(RayXLATrainOperator, dataset=dataset, **training, **shared)
        bench.storage.download(shared["checkpoint"]["checkpoint_uri"], file := bench.folder / "small.ckpt")
        for number in range(bench.rounds):
            bench.storage.write(new := f"s3://raw/small/new-{number}.parquet", rows_file(ROWS, 2 + number))
            bare.append(timed(bench.process, "bare_load.py", file, **NOT_A_TPU))
            evaluations.append(timed(bench.operator, RayXLAEvaluateOperator, dataset=dataset, **shared))
            predictions.append(timed(bench.operator, RayXLAPredictOperator, source=new, **shared))
    report("An evaluation of 1,000 rows", evaluations, bare, "at most 1.5")
    report("A prediction for 1,000 raw rows", predictions, bare, "at most 1.5")
