import pandas as pd
from pytorch_forecasting import TemporalFusionTransformer


class Model:
    def __init__(self, folder):
        self.model = TemporalFusionTransformer.load_from_checkpoint(folder / "model.ckpt")

    def predict(self, rows):
        return pd.DataFrame({"forecast": self.model.predict(rows).flatten()})

    def score(self, rows):
        found = self.model.predict(rows, return_y=True)
        return {"mae": (found.output - found.y[0]).abs().mean()}
