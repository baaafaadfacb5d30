"""Models that tell where they ran."""

import socket
import time
from pathlib import Path

import torch
from models import Regression
from resumable import Sensitive


class FromFiles(Regression):
    def __init__(self, scale, folder):
        super().__init__(scale)
        self.shift = float(Path(folder, "shift.txt").read_text())
        self.dropout = torch.nn.Dropout(0.2)

    def forward(self, x):
        return super().forward(self.dropout(x)) + self.shift

    def setup(self, stage):
        if stage != "predict":
            self.hosts = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(self.hosts, socket.gethostname())

    def validation_step(self, batch):
        super().validation_step(batch)
        self.log("hosts", float(len(set(self.hosts))))

    def predict_step(self, batch):
        return self(batch["x"])


class Gated(Sensitive):
    """Slow from the time that it makes the file `gate` until that is removed."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def on_train_batch_start(self, batch, index):
        if self.global_step == 3 and self.global_rank == 0:
            self.gate.touch()
        time.sleep(self.gate.exists())
