"""The tasks whose keys were recorded, and all that those depend on. To change a case is to lose its record."""

import json
import zipfile
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, task

import airflow_provider_rayxla
from tests.support import data

RECORDED = Path(__file__).with_name("v0.1")
SAMPLE = Path(__file__).parents[1] / "stored" / "v1"
STORE, RAW = "s3://mlops/released", "s3://raw/released"

_KEPT = json.loads((SAMPLE / "airflow.json").read_text().replace("s3://mlops/v1", STORE))
DATASET, TRAINED, UNFINISHED = _KEPT["dataset"], _KEPT["trained"], _KEPT["unfinished"]
_SAMPLE_CODE = SAMPLE / "store" / "code" / "d233154918a9248822f63dbacd35d674.zip"

# As text, so that no formatter changes their checksums.
_CODE = {
    "steps.py": (
        "from helpers.scale import FACTOR\n\n\n"
        "def top(rows, column):\n    return {'top': int(rows.to_pandas()[column].max())}\n\n\n"
        "def shift(frame, state):\n    return frame.assign(y=frame.y - state['top'])\n\n\n"
        "def scale(batch, by):\n    return {'y': batch['y'] * FACTOR * by['second']}\n\n\n"
        "def same(batch):\n    return batch\n"
    ),
    "helpers/__init__.py": "",
    "helpers/scale.py": "FACTOR = 2\n",
    "unused.py": "NAME = 'not imported by any step'\n",
    "vocabulary.txt": "one\ntwo\n",
}


def _table(ids, mark=","):
    return "".join(f"{mark.join(map(str, row))}\n" for row in [("id", "y"), *((id, id * 7 % 11) for id in ids)])


_SOURCES = {
    **{f"days/{day}.csv": _table(range(day * 20, day * 20 + 20)) for day in range(3)},
    "hive/day=1/rows.tsv": _table(range(5), "\t"),
    "export.dat": 'Prices\n1;"Zürich";1.234,5;31/01/2030\n2;n/a;7,25;01/02/2030\nTotal\n'.encode("cp1252"),
    "events.jsonl": '{"id": 1, "tags": ["a"], "y": 0.5}\n{"id": 2, "tags": [], "y": 1}\n',
    "notes.txt": "first\n\nthird\n",
}


def copy_sample(client, store, without=None):
    bucket, _, prefix = store.removeprefix("s3://").partition("/")
    for path in (SAMPLE / "store").rglob("*"):
        if path.is_file() and path.parent.name != without:
            key = f"{prefix}/{path.relative_to(SAMPLE / 'store')}"
            client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())


def lay_out(s3, folder):
    """The sample store and the sources in S3, and in `folder` the code of the sample (`model`) and other `code`."""
    client = s3.client()
    for page in client.get_paginator("list_objects_v2").paginate(Bucket="mlops", Prefix="released/"):
        for entry in page.get("Contents", ()):
            client.delete_object(Bucket="mlops", Key=entry["Key"])
    copy_sample(client, STORE)
    client.put_object(Bucket="raw", Key="v1/points.csv", Body=(SAMPLE / "source" / "points.csv").read_bytes())
    for name, content in _SOURCES.items():
        client.put_object(Bucket="raw", Key=f"released/{name}", Body=content)
    with zipfile.ZipFile(_SAMPLE_CODE) as archive:
        archive.extractall(folder / "model")
    return data.write_files(folder / "code", _CODE).parent


_DAYS = {"source": f"{RAW}/days"}
_FITTED = {**_DAYS, "fit": "steps:top", "fit_kwargs": {"column": "y"}, "transform": "steps:shift"}

DATASETS = {
    "a folder": _DAYS,
    "a list in its own order": {"source": [f"{RAW}/days/2.csv", f"{RAW}/days/[01].csv"]},
    "splits by file": {"source": {"train": f"{RAW}/days/[01].csv", "val": f"{RAW}/days/2.csv"}},
    "splits by hash": {**_DAYS, "splits": {"train": 0.5, "val": 0.25, "test": 0.25}, "split_hash_by": ["y", "id"]},
    "rendered from templates": {
        **_DAYS,
        "splits": "{'train': '0.75', 'val': 0.25}",
        "read_options": '{"header": "True", "skip_rows": "0", "quote": "None", "column_types": {"y": "float"}}',
        "cache_version": "None",
        "refresh": "False",
    },
    "every option of a delimited file": {
        "source": f"{RAW}/export.dat",
        "format": "csv",
        "read_options": {
            "encoding": "Windows-1252",
            "skip_rows": 1,
            "skip_footer": 1,
            "header": False,
            "trim": True,
            "delimiter": ";",
            "quote": '"',
            "escape": "\\",
            "decimal": ",",
            "thousands": ".",
            "column_names": ["id", "city", "price", "day"],
            "columns": ["day", "price", "city"],
            "column_types": {"city": "str"},
            "date_formats": {"day": "%d/%m/%Y"},
            "null_values": "n/a",
            "ragged_rows": "fill",
        },
    },
    "hive folders": {"source": f"{RAW}/hive", "read_options": {"hive_columns": True, "delimiter": "tab"}},
    "json lines": {"source": f"{RAW}/events.jsonl", "cache_version": 3},
    "text": {"source": f"{RAW}/notes.txt", "format": "text", "read_options": {"keep_blank_lines": True}},
    "bytes": {"source": f"{RAW}/notes.txt", "format": "bytes"},
    "records": {"source": [{"id": 1, "name": "é"}, {"id": 2, "name": None}]},
    "a transform with keywords": {
        **_DAYS,
        "transform": "steps:scale",
        "transform_kwargs": {"by": {"second": 3, "first": 1.5}},
        "batch_format": "numpy",
    },
    "a fit": {**_FITTED, "splits": {"train": 0.8, "val": 0.2}},
    "a fit on a split of files": {**_FITTED, "source": {"train": f"{RAW}/days/0.csv", "val": f"{RAW}/days/1.csv"}},
    "imports without a transform": {**_DAYS, "imports": ["helpers.scale"], "cache_version": "2030-01"},
    "a runtime_env": {
        **_DAYS,
        "transform": "steps:same",
        "batch_format": "pyarrow",
        "imports": ["unused"],
        "runtime_env": {
            "pip": ["six"],
            "env_vars": {"LEVEL": 3, "AWS_SESSION_TOKEN": "y"},
            "config": {"eager_install": False},
        },
    },
}

PREPROCESS, TRAIN = "RayPreprocessOperator", "RayXLATrainOperator"
EVALUATE, PREDICT = "RayXLAEvaluateOperator", "RayXLAPredictOperator"

# The arguments of the sample's dataset, and of its finished run.
SAMPLE_PREPROCESSING = {**_KEPT["arguments"]["preprocess"], "working_dir": "model"}
TRAINING = {**_KEPT["arguments"]["train"], "working_dir": "model", "device": "xla-cpu"}
_MODEL = {"checkpoint": TRAINED, "device": "cpu"}
_SLICE = {"device": "tpu", "num_workers": 2, "scaling_kwargs": {"accelerator_type": "TPU-V4", "topology": "2x2x2"}}
_OWN_DATA = {"datamodule": "installed.data:Module", "datamodule_kwargs": {"days": 7}}


def describe_day(prefix, ds, repeat=1):
    return {"text": prefix * repeat + ds}


JOBS = {
    **{f"preprocess {name}": (PREPROCESS, {"working_dir": "code", **case}) for name, case in DATASETS.items()},
    "preprocess with a refresh": (PREPROCESS, {**_DAYS, "refresh": True}),
    "preprocess with an alias's state": (
        PREPROCESS,
        {**_FITTED, "working_dir": "code", "state_from": "line@production"},
    ),
    "train": (TRAIN, TRAINING),
    "train with the defaults": (TRAIN, {"model": "installed:Model", "device": "cpu"}),
    "train on a tpu slice": (TRAIN, {**TRAINING, **_SLICE, "strategy": "fsdp"}),
    "train on neuron": (TRAIN, {**TRAINING, "device": "neuron", "devices_per_worker": 2}),
    "train on gpus": (TRAIN, {**TRAINING, "device": "gpu", "num_workers": "2", "resources_per_worker": {"CPU": 4}}),
    "train from an alias": (TRAIN, {**TRAINING, "warm_start": "line@production"}),
    "train from an alias to come": (TRAIN, {**TRAINING, "warm_start": "line@staging"}),
    "train on from a checkpoint": (TRAIN, {**TRAINING, "resume_from": TRAINED, "checkpoint_every": None}),
    "train with a datamodule": (TRAIN, {**TRAINING, **_OWN_DATA, "global_batch_size": None}),
    "train with every option": (
        TRAIN,
        {
            **TRAINING,
            "model_kwargs": {"width": 3, "layers": [1.0, None], "name": "é"},
            "object_args": {"state": DATASET, "days": f"{RAW}/days/", "words": "code/vocabulary.txt"},
            "collate": "stored_features:encode",
            "collate_kwargs": {"state": {}},
            "shuffle": False,
            "seed": "7",
            "metric_mode": "max",
            "checkpoint_every": timedelta(seconds=90),
            "max_failures": 0,
            "imports": ["stored_features"],
            "runtime_env": {"pip": ["six"], "env_vars": {"LEVEL": 3}},
            "trainer_kwargs": {
                "precision": "bf16",
                "accumulate_grad_batches": 2,
                "limit_train_batches": 0.5,
                "gradient_clip_val": 1.0,
                "gradient_clip_algorithm": "value",
                "overfit_batches": 0,
            },
        },
    ),
    "evaluate": (EVALUATE, {**_MODEL, "dataset": DATASET, "split": "val"}),
    "evaluate an alias on a tpu slice": (
        EVALUATE,
        {**_SLICE, "checkpoint": "line@production", "dataset": DATASET, "split": "val", "global_batch_size": 16},
    ),
    "evaluate with a datamodule": (EVALUATE, {**_MODEL, **_OWN_DATA, "working_dir": "code"}),
    "predict": (PREDICT, {**_MODEL, "source": "s3://raw/v1/points.csv", "keep_columns": ["y", "id"]}),
    "predict a dataset": (PREDICT, {**_MODEL, "dataset": DATASET, "output_prefix": "s3://raw/predicted/"}),
    "predict a dataset with kept columns": (PREDICT, {**_MODEL, **_SLICE, "dataset": DATASET, "keep_columns": "id"}),
    "command": ("RayJobOperator", {"entrypoint": "echo done"}),
    "command with resources": (
        "RayJobOperator",
        {
            "entrypoint": ["python", "steps.py", "two words", 3],
            "working_dir": "code",
            "entrypoint_num_cpus": 1,
            "entrypoint_num_gpus": "0.5",
            "entrypoint_memory": 1 << 20,
            "entrypoint_resources": {"disk": 2},
            "runtime_env": {"env_vars": {"LEVEL": 3}, "excludes": ["*.txt"]},
        },
    ),
    "function": ("task.ray", {}),
    "function with code": ("task.ray", {"working_dir": "code", "imports": ["unused"], "entrypoint_num_cpus": 1}),
}

# Task instances whose names Ray would not take as they are.
NAMES = {
    "mapped": {"dag_id": "daily", "task_id": "group.task", "map_index": 3, "try_number": 2},
    "long": {"dag_id": "a_dag_with_a_very_long_name_indeed", "task_id": "twenty-three-letters-of.a-task"},
    "not ascii": {"dag_id": "模型", "task_id": "größe"},
}

_BETTER = {**TRAINED, "metrics": {"val_loss": 0.0}}
MOVES = {
    "promote": ("PromoteCheckpointOperator", {"model_name": "new", "candidate": _BETTER, "metric": "val_loss"}),
    "roll back": ("RollbackModelOperator", {"model_name": "line", "to_version": 2, "hold": True}),
}


def operator(kind, arguments):
    """A new operator, as each try has. One that runs a job defers."""
    defaults = {"store": STORE, "deferrable": True}
    with DAG("daily", default_args=defaults):
        if kind == "task.ray":
            return task.ray(**defaults, **arguments)(describe_day)("day ", repeat=2).operator
        return getattr(airflow_provider_rayxla, kind)(task_id="task", **arguments)


def stored(s3, uri):
    """The names of all that is below a folder in S3."""
    bucket, _, prefix = f"{uri}/".removeprefix("s3://").partition("/")
    entries = s3.client().list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", ())
    return sorted(entry["Key"].removeprefix(prefix) for entry in entries)


def read(s3, uri):
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return s3.client().get_object(Bucket=bucket, Key=key)["Body"].read()


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())
