import json
from dataclasses import fields, is_dataclass

import pytest

from airflow_provider_rayxla.protocol.checkpoint import Saved
from airflow_provider_rayxla.protocol.codec import from_json, to_json
from airflow_provider_rayxla.protocol.dataset import (
    Function,
    Manifest,
    Preparation,
    Recipe,
    Request,
    Shard,
    SourceFile,
)
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.preprocess import PreprocessSpec
from airflow_provider_rayxla.protocol.progress import Progress
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.task import Event, Outcome, Record, TaskRef, Watch
from airflow_provider_rayxla.protocol.train import TrainSpec
from tests.support.checkpoints import metadata

RECIPE = Recipe(preparation=Preparation(Function("a:b", {"k": [1, None]})))
SOURCES = {"train": [SourceFile("a", "a", 1, "v")]}
WATCH, SAVED = Watch("j", "ray", TaskRef("d", "r", "t"), 1.5), Saved("u", 1, 0, None, True)
MODEL = ModelSpec("m:M", object_args={"x": {"uri": "u", "size": 1, "version": "v"}})
MESSAGES = [
    Record(0, WATCH, pins={"m@p": None}),
    Event(WATCH, Outcome(False, {"type": "StallError"})),
    Progress(checkpoints=[SAVED], uses=["a", None]),
    PreprocessSpec(Request(RECIPE, SOURCES, Function("a:fit")), "why", None),
    TrainSpec("run", Shape("cpu"), MODEL, 0),
    EvaluateSpec("c", MODEL, Shape("cpu"), 4, None, Request(RECIPE, SOURCES), EvaluateResult("c", None, "test"), None),
    Manifest(RECIPE, None, SOURCES, {"x": {"type": "int64", "tensor": True, "nulls": 0}}, {"a": [Shard("s", 1, 2, 3)]}),
    metadata(recipe=RECIPE, ledger=[SAVED]),
]


def as_a_later_release_writes(value):
    if is_dataclass(value):
        return {"new": 1, **{f.name: as_a_later_release_writes(getattr(value, f.name)) for f in fields(value)}}
    if isinstance(value, dict):
        return {key: as_a_later_release_writes(item) for key, item in value.items()}
    return [as_a_later_release_writes(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
@pytest.mark.parametrize("write", [to_json, as_a_later_release_writes])
def test_a_message_comes_back_whole_whatever_fields_a_later_release_adds(message, write):
    assert from_json(type(message), json.loads(json.dumps(write(message)))) == message
