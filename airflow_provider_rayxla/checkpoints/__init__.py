"""The one checkpoint format: writing, publishing, finding and reading it.

A checkpoint is a Lightning file with a JSON document of metadata beside it. The metadata is written last, so a
checkpoint exists only once it is complete. A sharded checkpoint keeps its large tensors in files of their own.

Writing and publishing, on the training workers:

- `snapshots.py` copies a Trainer's state to the host, as values that load safely anywhere.
- `pickled_objects.py` keeps the other objects apart, and puts them back for a reader that may unpickle them.
- `shard_writing.py` writes each worker's share of the large tensors to its disk.
- `publishing.py` uploads in the background, writes the metadata, and removes the checkpoints that are not kept.

Finding. These also run in Airflow, so they import no ML library:

- `checkpoint.py` is one checkpoint in the store, with its metadata.
- `runs.py` is a run: its attempts, its checkpoints, and the rules for which is the best and which are kept.
- `pins.py` protects a promoted checkpoint, and all that it needs, from removal.
- `predictors.py` has the files and the proof of a checkpoint's predictor class.
- `seen_rows.py` records which rows a model was trained on, and checks a split against them.

Reading:

- `reading.py` reads a file into a dict, and never runs code that is pickled in it.
- `stand_ins.py` has the inert objects that replace such code.
- `shard_reading.py` reads the tensors of a sharded checkpoint when they are needed.
- `proofs.py` records what the model answers for a few inputs, and replays that after loading.
- `restoring.py` loads a checkpoint into a Trainer, for a resume, a warm start, an evaluation or a prediction.
"""
