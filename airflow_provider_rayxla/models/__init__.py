"""A checkpoint as a usable model.

- `loading` rebuilds the LightningModule from the archived code and loads its weights. `script_data` checks that a
  script still has the data of its training.
- `cpu_model` calls that model on one batch. `user_predictor` builds and calls the user's predictor class instead.
- `scoring` cuts prepared rows into batches and turns the outputs into columns. Batch prediction uses it too.
- `predictor` joins these with the preparation of raw rows, which `raw_input` accepts in several forms.
- `export` writes all this into a folder, which MLflow loads through `mlflow_files` and `mlflow_model`.
"""
