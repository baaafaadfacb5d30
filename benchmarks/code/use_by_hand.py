"""`use_by_hand.py FOLDER BATCH [SOURCE]`: one Ray Data actor scores two models on the test rows, or predicts for
SOURCE.

The trained model stands in for the champion too.
"""

import sys

import pyarrow.fs
import ray
from transforms import featurize

folder, batch = sys.argv[1], int(sys.argv[2])


class Models:
    def __init__(self, count):
        import torch_xla
        from models import Regression

        filesystem, path = pyarrow.fs.FileSystem.from_uri(f"{folder}/model.ckpt?region=us-east-1")
        files = (filesystem.open_input_file(path) for _ in range(count))
        self.models = [Regression.load_from_checkpoint(file, "cpu").to(torch_xla.device()).eval() for file in files]

    def __call__(self, rows):
        import numpy as np
        import torch

        with torch.no_grad():
            given = {"x": torch.tensor(np.stack(rows["x"])).to(self.models[0].device)}
            if len(self.models) == 1:
                return {"prediction": self.models[0].predict_step(given).cpu().numpy()}
            return {f"loss_{index}": [model.loss(given).item()] for index, model in enumerate(self.models)}


def through_models(rows, count):
    pool = ray.data.ActorPoolStrategy(size=1)
    return rows.map_batches(Models, fn_constructor_args=[count], batch_size=batch, compute=pool)


if len(sys.argv) > 3:
    raw = ray.data.read_parquet(sys.argv[3])
    prepared = raw.map_batches(lambda table: featurize(table.to_pandas()), batch_format="pyarrow", batch_size=None)
    through_models(prepared, 1).write_parquet(f"{folder}/predictions")
else:
    print(through_models(ray.data.read_parquet(f"{folder}/split=test").select_columns(["x"]), 2).to_pandas().mean())
