"""A checkpoint as a usable model.

- `loading` rebuilds the LightningModule from the archived code and loads its weights. `script_settings` checks that a
  script has built the same model again.
- `cpu_model` calls that model on one batch.
- `scoring` cuts prepared rows into batches and turns the outputs into columns. Batch prediction uses it too.
- `predictor` joins these with the preparation of raw rows, which `raw_input` accepts in several forms.
"""
