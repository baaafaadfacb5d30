"""The keys are written out by hand, so a field that was forgotten there must not pass."""

from dataclasses import fields, is_dataclass, replace

import pytest

from airflow_provider_rayxla.protocol.dataset import Function, Preparation, Recipe
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store


def each_field_changed(message):
    for field in fields(message):
        value = getattr(message, field.name)
        for name, other in each_field_changed(value) if is_dataclass(value) else [(field.name, "other")]:
            yield name, replace(message, **{field.name: other})


@pytest.mark.parametrize(
    ("key", "message", "left_out"),
    [
        (lambda r: keys.recipe_key(Store(Storage(), "/s"), r), Recipe(preparation=Preparation(Function("a:b"))), set()),
        (keys.of_training, TrainSpec("run", Shape("cpu"), ModelSpec("m:M"), 0), {"run_uri", "reuse_key"}),
    ],
)
def test_every_field_changes_the_key(key, message, left_out):
    assert {name for name, changed in each_field_changed(message) if key(changed) == key(message)} == left_out
