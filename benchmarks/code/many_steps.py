"""`many_steps.py <store> <steps>`"""

import json
import sys
import tempfile
from pathlib import Path

import psutil
from one_worker import training_of

from airflow_provider_rayxla.protocol.model import ModelSpec

progress = {}
with tempfile.NamedTemporaryFile() as file:
    model = ModelSpec("models:Tiny", {"times": file.name})
    training_of(sys.argv[1], model, progress, max_steps=int(sys.argv[2])).train()
    ended = json.loads(Path(file.name).read_text())
memory, size = psutil.Process().memory_info().rss / 1e6, len(json.dumps(progress, default=vars)) / 1e3
print(json.dumps({"seconds": ended[-1] - ended[0], "memory": memory, "progress": size}))
