from pytorch_tabular import TabularModel


class Model:
    def __init__(self, folder):
        self.model = TabularModel.load_model(folder / "tabular")

    def predict(self, rows):
        return self.model.predict(rows).rename(columns={"sold_prediction": "forecast"})

    def score(self, rows):
        return {"mae": (self.predict(rows).forecast - rows.sold).abs().mean()}
