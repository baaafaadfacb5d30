"""Convert a model's `predict_step` to `model.pt2` and `model.onnx`. It needs the packages onnx and onnxscript.

    python examples/convert.py exported_folder prepared_rows.parquet

The results take prepared columns, such as those of a file of the model's dataset. The transform is not part of them.
"""

import sys

import numpy as np
import pandas as pd
import torch

from airflow_provider_rayxla import open_checkpoint


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model.predict_step(batch)


step = Step(open_checkpoint(sys.argv[1]).load_model()).eval()
batch = {name: torch.tensor(np.stack(values)) for name, values in pd.read_parquet(sys.argv[2]).head(8).items()}
rows = torch.export.Dim("rows")
program = torch.export.export(step, (batch,), dynamic_shapes=({name: {0: rows} for name in batch},))
torch.export.save(program, "model.pt2")
torch.onnx.export(program, f="model.onnx", input_names=list(batch))
