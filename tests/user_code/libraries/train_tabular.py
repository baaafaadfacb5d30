"""A model of pytorch-tabular, which fits its encoders on the rows that it is given."""

import sys

import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

sales = pd.read_csv(sys.argv[1])
model = TabularModel(
    data_config=DataConfig(target=["sold"], continuous_cols=["season"], categorical_cols=["shop"]),
    model_config=CategoryEmbeddingModelConfig(task="regression", layers="8-4"),
    optimizer_config=OptimizerConfig(),
    trainer_config=TrainerConfig(max_epochs=2, batch_size=32, progress_bar="none"),
)
model.fit(sales)
model.save_model("tabular")
model.predict(sales).rename(columns={"sold_prediction": "expected"}).to_csv("expected.csv")
