"""The examples and the tutorial. The long tests run them on one stack; tests/test_demo.py runs the flights retrain."""

import io
import json
import re
import runpy
import shutil
import sqlite3
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from airflow.dag_processing.dagbag import DagBag
from PIL import Image

from airflow_provider_rayxla.local import flights
from airflow_provider_rayxla.local.stack import Stack
from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from tests.support import data
from tests.support.tasks import Task
from tests.support.waiting import wait_for

CPU = {"device": "cpu"}
TUTORIAL = (Path(__file__).parents[1] / "docs" / "guides" / "first-retrain.md").read_text()


@pytest.fixture(scope="module")
def dags(tmp_path_factory):
    """The examples, and beside them the files that the tutorial has its reader write."""
    dags = shutil.copytree(flights.examples_folder(), tmp_path_factory.mktemp("dags"), dirs_exist_ok=True)
    written = re.findall(r"`dags_examples/(\S+\.py)`:\n\n```python\n(.*?)```", TUTORIAL, re.S)
    return data.write_files(dags, dict(written))


def test_every_example_is_a_dag_and_has_the_code_that_it_names(dags):
    bag = DagBag(dags)
    tasks = [task for dag in bag.dags.values() for task in dag.tasks]
    arguments = [task.dag.default_args | getattr(task, "partial_kwargs", vars(task)) for task in tasks]
    named = [
        (given["working_dir"], *given[name].split(":"))
        for given, name in product(arguments, ("fit", "transform", "model", "collate"))
        if given.get(name)
    ]

    assert bag.import_errors == {}
    assert set(bag.dags) == {file.stem for file in dags.glob("*.py")} > {"retrain_flights", "retrain_air_time"}
    assert {folder for folder, _, _ in named} == {file.parent.name for file in dags.glob("*/*.py")}
    for folder, module, name in named:
        assert name in re.findall(r"^(?:def|class) (\w+)", (dags / folder / f"{module}.py").read_text(), re.M)


def test_every_example_that_promotes_on_a_schedule_can_do_so_again_when_its_data_has_changed(dags):
    bags = DagBag(dags), DagBag(Path(__file__).parents[1] / "examples" / "retrain_with_script.py")
    tasks = [task for bag in bags for dag in bag.dags.values() for task in dag.tasks]
    promotions = [task for task in tasks if task.task_type == "PromoteCheckpointOperator" and task.dag.schedule]

    assert "retrain_with_script" in {task.dag_id for task in promotions}
    assert [task.dag_id for task in promotions if task.candidate.operator.baseline is None] == []


@pytest.fixture(scope="module")
def stack(dags, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("examples"), dags) as running:
        flights.upload(running.s3)
        yield running


@pytest.fixture(scope="module")
def january(stack):
    return pd.read_csv(io.BytesIO(Storage(stack.s3.client).read("s3://raw/flights/2013-01.csv")))


class Run:
    def __init__(self, stack, dag_id, conf):
        self.airflow, self.key = stack.airflow, (dag_id, stack.airflow.trigger(dag_id, conf))

    def result(self, task_id, map_index=-1):
        state = wait_for(lambda: {self.airflow.run_state(*self.key)} & {"success", "failed"}, self.key, timeout=1200)
        failed = [ti for ti in self.airflow.task_instances(*self.key) if ti["state"] == "failed"]
        assert state == {"success"}, [
            self.airflow.task_log(*self.key, ti["task_id"], None, ti["map_index"]) for ti in failed
        ]
        return self.airflow.xcom(*self.key, task_id, map_index=map_index)


@pytest.mark.long
@pytest.mark.services
def test_the_rolling_window_and_the_image_classifier(stack, january):
    for day in (3, 4, 5, 7, 8, 9, 10):
        data.put(stack.s3, f"s3://raw/daily/date=2013-01-{day:02}/flights.csv", january[january.day == day])
    chance = np.random.default_rng(0)
    for (channel, name), index in product(enumerate(("red", "green", "blue")), range(25)):
        pixels, buffer = chance.integers(0, 100, (20, 20, 3), np.uint8), io.BytesIO()
        pixels[..., channel] += 120
        Image.fromarray(pixels).save(buffer, "png")
        data.put(stack.s3, f"s3://raw/images/{name}/{index}.png", buffer.getvalue())

    window, images = Run(stack, "rolling_window", {**CPU, "today": "2013-01-10"}), Run(stack, "classify_images", CPU)

    assert window.result("preprocess")["files_processed"] == 6
    assert window.result("preprocess")["rows_by_split"]["val"] == january[january.day == 9].arr_delay.count()
    again = Run(stack, "rolling_window", {**CPU, "today": "2013-01-10"}).result("train")
    assert again == {**window.result("train"), "job_id": None}
    assert images.result("train")["metrics"]["val_accuracy"] > 0.9


@pytest.mark.long
@pytest.mark.services
def test_the_export_from_a_warehouse(stack, january, tmp_path):
    dated = january.assign(flight_date=january.day.map("2013-01-{:02}".format))
    with sqlite3.connect(tmp_path / "warehouse.db") as database:
        dated.to_sql("flights", database, index=False)
    stack.airflow.add_connection("warehouse", conn_type="sqlite", host=str(tmp_path / "warehouse.db"))
    data.put(stack.s3, "s3://raw/warehouse/2013-01-01.parquet", dated[dated.day == 1].reset_index(drop=True))

    run = Run(stack, "retrain_from_warehouse", {**CPU, "today": "2013-01-03"})

    counts = january.groupby("day").arr_delay.count()
    assert run.result("preprocess")["rows_by_split"] == {"train": counts[1], "val": counts[2]}
    assert run.result("train")["step"] == 2 * (counts[1] // 256)


@pytest.mark.long
@pytest.mark.services
def test_the_tutorial_ends_with_a_promoted_model(stack):
    run = Run(stack, "retrain_air_time", CPU)

    assert run.result("promote")["version"] == 1
    assert run.result("score")["metrics"]["minutes_off"] < 12


@pytest.mark.long
@pytest.mark.services
def test_sweep_approval_prediction_rollback_and_pruning(stack, january):
    sweep = Run(stack, "sweep", CPU)
    runs = [sweep.result("train", index) for index in (0, 1)]
    best = max(runs, key=lambda run: run["metrics"]["val_auc"])
    assert sweep.result("promote")["checkpoint_uri"] == best["checkpoint_uri"] == runs[1]["checkpoint_uri"]

    approval = Run(stack, "approve_promotion", CPU)
    path = "/dags/{}/dagRuns/{}/taskInstances/approve/-1/hitlDetails".format(*approval.key)
    wait_for(
        lambda: stack.airflow.api.get(path).is_success or stack.airflow.run_state(*approval.key) == "failed",
        "the question",
        300,
    )
    assert stack.airflow.run_state(*approval.key) == "running", approval.result("promote")
    assert "test_auc" in stack.airflow.api.get(path).json()["body"]
    stack.airflow.api.patch(path, json={"chosen_options": ["Approve"]}).raise_for_status()
    assert approval.result("promote")["checkpoint_uri"] == best["checkpoint_uri"]

    coming = january[january.day == 31].drop(columns=["arr_delay", "dep_delay"])
    data.put(stack.s3, "s3://raw/upcoming/tomorrow.csv", coming)
    folder = Run(stack, "predict_flights", CPU).result("predict")["predictions_uri"]
    predicted = pd.read_parquet(io.BytesIO(Storage(stack.s3.client).read(f"{folder}/predictions.parquet")))
    assert predicted.carrier.tolist() == coming.carrier.tolist() and predicted.chance_late.between(0, 1).all()

    assert Run(stack, "roll_back", {"version": 1}).result("roll_back")["version"] == 2
    assert Run(stack, "prune_store", {}).result("prune") == {"deleted_objects": 0, "deleted_bytes": 0}
    listing = subprocess.run(
        [Path(sys.executable).with_name("rayxla"), "models"], env=stack.airflow.env, capture_output=True, text=True
    )
    assert "delay@production: version 2, on hold" in listing.stdout and "delay@staging: version 1" in listing.stdout


@pytest.mark.long
@pytest.mark.services
def test_fine_tuning_a_pretrained_model_with_fsdp(stack):
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name)
        Storage(stack.s3.client).upload(Path(path), f"s3://raw/models/minilm/{name}")
    words = {0: ("awful", "dull", "terrible", "boring"), 1: ("wonderful", "great", "lovely", "superb")}
    things = {
        "train": [f"the {a} {b}" for a in ("new", "old", "long") for b in ("film", "book", "meal", "trip", "show")],
        "val": ["the play"],
    }
    for split, subjects in things.items():
        rows = [{"text": f"{s} was {w}", "label": label} for s in subjects for label in words for w in words[label]]
        data.put(stack.s3, f"s3://raw/reviews/{split}.jsonl", "\n".join(map(json.dumps, rows)).encode())

    result = Run(stack, "finetune_text", {}).result("train")

    assert result["step"] == 15 and result["metrics"]["val_accuracy"] >= 0.75


def test_delays_from_the_weather_and_the_last_flight_are_those_of_pandas_on_the_whole_tables(dags, airflow, s3, store):
    """The example's tasks with their own arguments, on enough data for Ray Data to shuffle it."""
    tasks = DagBag(dags / "weather_and_last_flight.py").dags["weather_and_last_flight"].task_dict
    raw, storage, code = data.raw_prefix(), Storage(s3.client), dags / "late_planes"
    every = pd.read_csv(flights.table_path("flights.csv.zip"), parse_dates=["time_hour"]).query(
        "month * 100 + day <= 410"
    )
    weather = pd.read_csv(flights.table_path("weather.csv"), parse_dates=["time_hour"])
    every = every.sort_values("month", kind="stable", ignore_index=True)
    is_coming = (every.month == 4) & (every.day == 10)
    for month, rows in every[~is_coming].groupby("month"):
        data.put(s3, f"{raw}/flown/{month}.csv", rows)
    data.put(s3, f"{raw}/coming.csv", every[is_coming].drop(columns=["arr_delay", "dep_delay"]))
    data.put(s3, f"{raw}/weather/1.csv", weather[weather.time_hour < "2013-04-10 05:00"])

    def run(task_id, *names, **more):
        own = {name: getattr(tasks[task_id], name) for name in names}
        return Task(airflow, tasks[task_id].task_type, store=store, working_dir=str(code), **own, **more)

    prepared = run(
        *("preprocess", "group_by", "order_by", "fit", "transform", "feature_columns", "splits"),
        source=f"{raw}/flown/",
        joins=[{**tasks["preprocess"].joins[0], "source": f"{raw}/weather/"}],
        lookback=str(tasks["preprocess"].lookback),
    ).result()
    trained = run("train", "model", "global_batch_size", "trainer_kwargs", dataset=prepared, **CPU).result()
    data.put(s3, f"{raw}/weather/2.csv", weather[weather.time_hour >= "2013-04-10 05:00"])
    given = {"checkpoint": trained, "source": f"{raw}/coming.csv", "history": f"{raw}/flown/4.csv"}
    predicted = run("predict", "keep_columns", **given, **CPU).result()

    dataset, encode = (
        Dataset.open(storage, prepared["dataset_uri"]),
        runpy.run_path(code / "plane_features.py")["encode"],
    )
    whole = every.assign(arr_delay=every.arr_delay.mask(is_coming)).sort_values("time_hour", kind="stable")
    reports = weather[["origin", "time_hour", "wind_speed", "precip", "visib"]].sort_values("time_hour")
    whole = pd.merge_asof(whole.reset_index(), reports, on="time_hour", by="origin")
    whole = whole.sort_values(["tailnum", "time_hour", "minute", "index"], ignore_index=True)
    expected = encode(whole, dataset.state)["x"][np.argsort(whole["index"].to_numpy())]
    found = np.concatenate([np.stack(dataset.to_arrow(split).to_pandas().x) for split in dataset.splits])
    assert sorted(found.tolist()) == sorted(expected[~is_coming].tolist())
    assert trained["metrics"]["val_auc"] > 0.65 and predicted["joins"][0]["unmatched"] == 0
    model = Checkpoint.open(storage, trained["checkpoint_uri"]).load_model()
    chances = model.predict_step({"x": torch.from_numpy(expected[is_coming])})["chance_late"].detach()
    rows = pd.read_parquet(io.BytesIO(storage.read(f"{predicted['predictions_uri']}/predictions.parquet")))
    assert rows.flight.tolist() == every.flight[is_coming].tolist()
    np.testing.assert_allclose(rows.chance_late, chances, rtol=1e-5)


@pytest.mark.long
@pytest.mark.services
def test_a_champion_that_got_worse_is_rolled_back_and_drift_starts_a_retrain(dags, tmp_path, january):
    """The second model is trained on labels that are turned around, and promoted by its score on those."""
    single = (Path(__file__).parent / "dags" / "single_tasks.py").read_text()
    own = data.write_files(shutil.copytree(dags, tmp_path / "dags"), {"single_tasks.py": single})
    with Stack(tmp_path / "stack", own) as stack:

        def task(operator, **arguments):
            return Task(stack.airflow, operator, **{"working_dir": None, **arguments}).result()

        def promote(name, rows):
            data.put(stack.s3, f"s3://raw/{name}/1.csv", rows)
            code, features = {"working_dir": "flights"}, ["year", "month", "day", "hour", "carrier", "origin", "dest"]
            given = {"transform": "features:hash_categories", "splits": {"train": 0.9, "val": 0.1}, **code}
            dataset = task("RayPreprocessOperator", source=f"s3://raw/{name}/", feature_columns=features, **given)
            given = {"global_batch_size": 64, "trainer_kwargs": {"max_epochs": 3}, **code, **CPU}
            trained = task("RayXLATrainOperator", model="model:hashed_delay_model", dataset=dataset, **given)
            scored = task(
                "RayXLAEvaluateOperator",
                checkpoint=trained,
                baseline="delay@production",
                dataset=dataset,
                split="val",
                **CPU,
            )
            rules = {"metric": "test_auc", "metric_mode": "max", "allow_seen_rows": True}
            return task("PromoteCheckpointOperator", candidate=scored, model_name="delay", **rules)

        first = promote("first", january[january.day < 15])
        promote("second", january[january.day < 15].assign(arr_delay=lambda f: 30 - f.arr_delay))
        data.put(stack.s3, "s3://raw/labelled/1.csv", january[january.day >= 25])
        assert Run(stack, "roll_back_if_worse", CPU).result("roll_back")["checkpoint_uri"] == first["checkpoint_uri"]

        for origin, starts in ((january.origin, False), ("SFO", True)):
            data.put(stack.s3, "s3://raw/upcoming/1.csv", january.assign(origin=origin)[january.day == 16 + starts])
            run = Run(stack, "retrain_on_drift", CPU)
            assert ("origin" in [one["column"] for one in run.result("check")["anomalies"]]) == starts
            assert stack.airflow.task_instance(*run.key, "retrain")["state"] == ("success" if starts else "skipped")
