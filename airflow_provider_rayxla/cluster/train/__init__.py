"""The training job. Start with `job.py`, and then read `worker.py` from top to bottom.

- `job.py` is the driver. It starts the workers, and each start is one attempt at the run.
- `worker.py` takes a worker through an attempt. It calls on the other files, in this order:
- `attempt.py` claims the run, chooses the checkpoint to start from, and at the end builds the result.
- `artifacts.py` copies the files that the user's code writes to the store.
- `feeds.py` makes the data loaders for a dataset. With `script=`, `script_training.py` runs the user's script instead.
- `history.py` records the values that are logged, and looks after the user's loggers. `tracking.py` does so for
  those of MLflow and W&B.
- `user_checkpoints.py` looks after the files of the user's own `ModelCheckpoint`s.
- `progress.py`, `monitoring.py`, `saving.py` and `resuming.py` each have a callback that we add to the Trainer.

`last_validation.py` has a callback that only `rayxla run --max-steps` adds.
"""
