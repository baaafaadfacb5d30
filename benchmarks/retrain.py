"""A second day's retrain: one new file beside 100 known ones, and two epochs on two workers."""

import shutil

from benchmarks.cache import FILES, OPTIONS, source_file, upload_source
from benchmarks.harness import report, timed

BATCH = 8192


def run(bench):
    from airflow_provider_rayxla import RayPreprocessOperator, RayXLATrainOperator

    source, store = "s3://raw/retrain", bench.new_store()
    upload_source(bench, source)

    def with_operators():
        dataset = bench.operator(RayPreprocessOperator, store=store, source=source, **OPTIONS)
        assert dataset["files_processed"] == 1
        training = {"model": "models:Regression", "global_batch_size": BATCH, "trainer_kwargs": {"max_epochs": 2}}
        bench.operator(RayXLATrainOperator, store=store, dataset=dataset, device="xla-cpu", num_workers=2, **training)

    def by_hand(output):
        bench.script("preprocess_by_hand.py", source, output)
        bench.script("train_by_hand.py", output, BATCH)

    ours, theirs = [], []
    # Two logical CPUs hold the workers, and Ray Data needs others beside them.
    with bench.cluster(cpus=4, object_store_bytes=6 << 30):
        bench.operator(RayPreprocessOperator, store=store, source=source, **OPTIONS)
        for day in range(bench.rounds):
            bench.storage.write(f"{source}/new.parquet", source_file(FILES + day))
            theirs.append(timed(by_hand, output := bench.new_store()))
            bench.remove(output)
            # As on nodes that were started for today's run.
            shutil.rmtree(bench.folder / "node", ignore_errors=True)
            ours.append(timed(with_operators))
    report("A second day's retrain", ours, theirs, "at most 0.4")
    for prefix in (source, store):
        bench.remove(prefix)
