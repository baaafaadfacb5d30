from neuralforecast import NeuralForecast


class Model:
    def __init__(self, folder):
        self.forecaster = NeuralForecast.load(str(folder / "forecaster"))

    def predict(self, rows):
        return self.forecaster.predict(rows).rename(columns={"NHITS": "forecast"})

    def score(self, rows):
        both = self.predict(rows[rows.day < rows.day.max() - 3]).merge(rows)
        return {"mae": (both.forecast - both.sold).abs().mean()}
