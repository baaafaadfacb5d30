"""The Lightning strategies: `xla/` for XLA devices, and `native/` for `cpu` and `gpu`. The modules here serve both.

- `environment` and `precision` are plugins for the Trainer.
- `decisions` and `loaders` keep the ranks in step.
- `gradient_averaging` and `sync_batch_norm` combine what the ranks compute.
- `large_models` builds a model that is too large for one host, and `split_state` loads a checkpoint into it.
"""
