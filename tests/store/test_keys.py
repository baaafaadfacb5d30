"""The keys are written out by hand, so a field that was forgotten there must not pass."""

from dataclasses import fields, is_dataclass, replace

import pytest

from airflow_provider_rayxla.protocol.contract import Contract, RawColumn
from airflow_provider_rayxla.protocol.dataset import Function, Grouping, Preparation, Recipe
from airflow_provider_rayxla.protocol.joins import Join
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store

PREPARATION = Preparation(
    Function("a:b"), joins=[Join(["t"], [["a", "a"]])], grouping=Grouping(["a"], ["b"]), row_schema=Function("a:c")
)
RECIPE = Recipe(preparation=PREPARATION, contract=Contract([RawColumn("a", "int64")]))
IN_THE_REQUESTS_KEY = ("tables", "by_time")
# How well the training rows matched, and their statistics.
OF_THE_CONTRACTS_TRAINING = ("joins", "profiles_uri")
# From the dataset and the warm start, or only a permission to refuse less.
DERIVED = ("recipe", "grows", "allow_state_change", "training_rows_uri", "lenient_arguments", "variables")


def each_field_changed(message):
    for field in fields(message):
        value = getattr(message, field.name)
        changed = [] if isinstance(value, list) and value else "other"
        for name, other in each_field_changed(value) if is_dataclass(value) else [(field.name, changed)]:
            yield name, replace(message, **{field.name: other})


@pytest.mark.parametrize(
    ("key", "message", "left_out"),
    [
        (
            lambda r: keys.recipe_key(Store(Storage(), "/s"), r),
            RECIPE,
            {"nullable", "null_forms", "packages", *OF_THE_CONTRACTS_TRAINING, *IN_THE_REQUESTS_KEY},
        ),
        (
            keys.of_training,
            TrainSpec("run", Shape("cpu"), ModelSpec("m:M"), 0),
            {"run_uri", "reuse_key", "is_tracked", *DERIVED},
        ),
    ],
)
def test_every_field_changes_the_key(key, message, left_out):
    assert {name for name, changed in each_field_changed(message) if key(changed) == key(message)} == left_out


def test_a_joins_rule_changes_the_key_and_its_files_do_not():
    def key(**changes):
        joins = [replace(PREPARATION.joins[0], **changes)]
        return keys.recipe_key(Store(Storage(), "/s"), replace(RECIPE, preparation=replace(PREPARATION, joins=joins)))

    assert key(on=[["a", "b"]]) != key() == key(source=["other"])
