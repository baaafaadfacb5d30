"""`first_load.py CHECKPOINT [unchecked]`: seconds for a new process's first `predictor()`, with its imports."""

import sys
import time

from airflow_provider_rayxla import open_checkpoint

start = time.perf_counter()
open_checkpoint(sys.argv[1]).predictor(allow_changed_model=len(sys.argv) > 2)
print(time.perf_counter() - start)
