"""`class_path` entries among the keywords. What they train to is in tests/cluster/train/test_stock_lightning.py."""

from typing import Any

import pytest
from torch import nn

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.usercode import building, objects

RELU = {"class_path": "torch.nn.ReLU"}


def takes(layer: nn.Module = None, plain: dict | None = None, loose: dict[str, Any] | None = None, untyped=None):
    return {"layer": layer, "plain": plain, "loose": loose, "untyped": untyped}


def built(**given):
    return objects.build(f"{__name__}:takes", given, "model")


def test_an_entry_is_built_at_any_depth_unless_the_parameter_is_a_plain_dict():
    result = built(layer=RELU, plain={"a": [RELU]}, loose={"a": [RELU]}, untyped=[{"a": RELU}])

    assert result["plain"] == {"a": [RELU]}
    assert {type(one) for one in (result["layer"], result["loose"]["a"][0], result["untyped"][0]["a"])} == {nn.ReLU}


@pytest.mark.parametrize(
    "entry",
    [
        {"class_path": "resnet50"},
        {"class_path": "own.registry.Name"},
        {"class_path": "torch.nn.ReLU", "init_args": {"repeat": 2}},
        {"class_path": "torch.nn.ReLU", "args": []},
    ],
    ids=str,
)
def test_an_entry_in_the_users_own_format_is_passed_on_without_a_hint_and_refused_with_one(entry):
    assert built(untyped=entry)["untyped"] == entry
    with pytest.raises(ConfigurationError):
        built(layer=entry)


@pytest.mark.parametrize("reference", ["jsno:Net", "json.decodr:Net", "json:JSONDecodr"])
def test_a_mistyped_reference_is_named_in_full(reference):
    with pytest.raises(ConfigurationError, match=f"model.*'{reference}'.*Did you mean"):
        building.resolve(reference, "model")
