"""`loading.py CHECKPOINT`: seconds for `predictor()` with and without replaying the proofs, once all is imported."""

import json
import statistics
import sys
import time

from airflow_provider_rayxla import open_checkpoint

times = {False: [], True: []}
open_checkpoint(sys.argv[1]).predictor()
for _ in range(15):
    for unchecked, seconds in times.items():
        start = time.perf_counter()
        predictor = open_checkpoint(sys.argv[1]).predictor(allow_changed_model=unchecked)
        seconds.append(time.perf_counter() - start)
        del predictor
print(json.dumps([statistics.median(seconds) for seconds in times.values()]))
