"""Memory and stall with sharded checkpoints, for 2 GB of state on four workers."""

import json
import uuid
from collections import defaultdict

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.store.backends.storage import in_parallel
from benchmarks.harness import report


def train(bench, **options):
    store, group = bench.new_store(), uuid.uuid4().hex
    given = json.dumps({"checkpoint_format": "sharded", **options})
    ranks = in_parallel(
        lambda rank: bench.process("split_model.py", store, group, rank, given, OMP_NUM_THREADS="1"), range(4)
    )
    peaks = {phase: max(rank["peaks"][phase] for rank in ranks) / 1e6 for phase in ranks[0]["peaks"]}
    return (
        store,
        ranks[0]["uri"],
        peaks,
        {name: max(rank["times"][name] for rank in ranks) for name in ranks[0]["times"]},
    )


def run(bench):
    found = defaultdict(list)
    for _ in range(bench.rounds):
        store, uri, new, times = train(bench, epochs=1)
        resumed, warm = train(bench, epochs=2, resume_from=uri), train(bench, epochs=1, warm_start=uri)
        figures = {
            **times,
            "synchronous": times["stall"] + times["upload"],
            "state": Checkpoint.open(bench.storage, uri).record.size / 1e6,
            "building": new["starting"],
            "a step": new["training"],
            "saving": new["saving"],
            "resuming": resumed[2]["starting"],
            "a warm start": warm[2]["starting"],
        }
        for name, value in figures.items():
            found[name].append(value)
        for prefix in (store, resumed[0], warm[0]):
            bench.remove(prefix)
    for phase in ("building", "saving", "resuming", "a warm start", "a step"):
        reach = "none" if phase == "a step" else "at most 0.5"
        report(f"Highest peak above idle in {phase}, against the state", found[phase], found["state"], reach, "MB")
    report("Stall, against waiting for the shards' upload", found["stall"], found["synchronous"], "at most 0.25")
    report("Stall, against one file and its upload", found["stall"], found["file"], "at most 0.25")
