"""A Temporal Fusion Transformer, trained as pytorch-forecasting has it done. It saves nothing itself."""

import sys

import lightning
import pandas as pd
from pytorch_forecasting import GroupNormalizer, QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

sales = pd.read_csv(sys.argv[1])
training = TimeSeriesDataSet(
    sales[sales.day < sales.day.max() - 3],
    time_idx="day",
    target="sold",
    group_ids=["shop"],
    static_categoricals=["shop"],
    time_varying_unknown_reals=["sold"],
    max_encoder_length=12,
    max_prediction_length=4,
    target_normalizer=GroupNormalizer(groups=["shop"]),
)
validation = TimeSeriesDataSet.from_dataset(training, sales, predict=True)
model = TemporalFusionTransformer.from_dataset(training, hidden_size=4, loss=QuantileLoss(), learning_rate=0.03)
trainer = lightning.Trainer(max_epochs=2, limit_train_batches=3, gradient_clip_val=0.1)
trainer.fit(model, training.to_dataloader(batch_size=16), validation.to_dataloader(train=False, batch_size=16))
pd.DataFrame({"expected": model.predict(sales).cpu().flatten()}).to_csv("expected.csv")
