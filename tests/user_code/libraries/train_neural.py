"""An N-HiTS of neuralforecast, which keeps its scalers outside the LightningModule."""

import sys

import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS

sales = pd.read_csv(sys.argv[1])
model = NHITS(h=4, input_size=12, max_steps=6, val_check_steps=3, mlp_units=[[8, 8]] * 3, early_stop_patience_steps=5)
forecaster = NeuralForecast([model], freq=1, local_scaler_type="standard")
forecaster.fit(sales, val_size=4, id_col="shop", time_col="day", target_col="sold")
forecaster.save("forecaster", overwrite=True)
forecaster.predict(sales).rename(columns={"NHITS": "expected"}).to_csv("expected.csv")
