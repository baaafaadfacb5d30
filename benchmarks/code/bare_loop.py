"""torch-xla alone, on batches in the host's memory. Writes the time at which each step ended to a file."""

import json
import sys
import time
from pathlib import Path

import torch
import torch_xla
from models import Regression

settings, rows, steps = map(json.loads, sys.argv[1:4])
device = torch_xla.device()
model = Regression(**settings).to(device)
optimizer, ended = model.configure_optimizers(), []
for batch in torch.rand(steps, rows, 64):
    optimizer.zero_grad()
    model.loss({"x": batch.to(device)}).backward()
    optimizer.step()
    torch_xla.sync()
    ended.append(time.time())
Path(sys.argv[4]).write_text(json.dumps(ended))
