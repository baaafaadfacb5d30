"""torch-xla alone, on batches in the host's memory. Prints the time at which each step ended."""

import json
import sys
import time

import torch
import torch_xla
from models import Regression

settings, rows, steps = map(json.loads, sys.argv[1:])
device = torch_xla.device()
model = Regression(**settings).to(device)
optimizer, ended = model.configure_optimizers(), []
for batch in torch.rand(steps, rows, 64):
    optimizer.zero_grad()
    model.loss({"x": batch.to(device)}).backward()
    optimizer.step()
    torch_xla.sync()
    ended.append(time.time())
print(json.dumps(ended))
