"""`class_path` entries among the keywords. What they train to is in tests/cluster/train/test_stock_lightning.py."""

from typing import Any

import pytest
from lightning import Trainer
from torch import nn

from airflow_provider_rayxla.errors import ConfigurationError, UserCodeError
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
def test_an_entry_in_the_users_own_format_needs_an_annotation_unless_an_earlier_release_trained_with_it(entry):
    assert built(plain=entry)["plain"] == built(loose=entry)["loose"] == entry
    assert objects.build(f"{__name__}:takes", {"untyped": entry}, "model", lenient=True)["untyped"] == entry
    with pytest.raises(ConfigurationError):
        built(layer=entry)
    with pytest.raises(ConfigurationError, match=r"model_kwargs\['untyped'\]"):
        built(untyped=entry)


MISTAKES = [
    ({"class_path": "torch.nn.ReLu"}, "no 'ReLu' in it. Did you mean 'ReLU'"),
    ({"class_path": "troch.nn.ReLU"}, "the module 'troch'"),
    ({"class_path": "EarlyStoping"}, "Did you mean 'EarlyStopping'"),
    ({"class_path": "torch.nn.ReLU", "init_args": {"inplce": True}}, "Did you mean 'inplace'"),
    ({"class_path": "torch.optim.SGD", "init_args": {"momentun": 0.9}}, "Did you mean 'momentum'"),
    ({"class_path": "torch.nn.ReLU", "init_arg": {}}, "Did you mean 'init_args'"),
    ({"class_path": "torch.nn.ReLU", "init_args": [1]}, "must be a dict"),
    ({"class_path": "torch.nn.ReLU", "init_args": {"inplace": "maybe"}}, "must be true or false"),
    ({"classpath": "torch.nn.ReLU"}, "'classpath', but no 'class_path'"),
    ({"Class-Path": "torch.nn.ReLU"}, "'Class-Path', but no 'class_path'"),
    ({"class_pth": "torch.nn.ReLU"}, "'class_pth', but no 'class_path'"),
    ({"class": "torch.nn.ReLU", "init_args": {}}, "'init_args', but no 'class_path'"),
]


@pytest.mark.parametrize(("entry", "named"), MISTAKES, ids=str)
def test_a_misspelt_entry_is_refused_by_name_wherever_it_stands(entry, named):
    nested = {"class_path": f"{__name__}.takes", "init_args": {"untyped": entry}}
    for given in ({"untyped": entry}, {"layer": entry}, {"loose": {"a": [entry]}}, {"untyped": nested}):
        with pytest.raises(ConfigurationError, match=named):
            built(**given)
    with pytest.raises(ConfigurationError, match=named):
        objects.keywords_for(Trainer, {"callbacks": [entry]})


def test_a_dict_that_only_resembles_an_entry_is_passed_on():
    given = {"data_path": "a.b", "class_map": "c.d", "class_names": ["e"], "class_paths": ["f"]}

    assert built(untyped=given)["untyped"] == given


def test_a_constructor_that_raises_fails_with_its_entry_and_its_cause():
    with pytest.raises(UserCodeError, match=r"torch\.nn\.Dropout for model_kwargs\['untyped'\]: dropout probability"):
        built(untyped={"class_path": "torch.nn.Dropout", "init_args": {"p": 7}})


def reads_its_entry(entry):
    return entry["class_path"]


def test_a_model_that_reads_the_entry_is_told_how_to_get_it():
    with pytest.raises(UserCodeError, match="annotate it as dict"):
        objects.build(f"{__name__}:reads_its_entry", {"entry": RELU}, "model")
    assert objects.build(f"{__name__}:reads_its_entry", {"entry": RELU}, "model", lenient=True) == "torch.nn.ReLU"


def test_text_is_converted_within_an_entry_and_an_entry_may_be_text():
    entry = {"class_path": "torch.nn.Linear", "init_args": {"in_features": "2", "out_features": 1, "bias": "no"}}

    assert built(layer=entry)["layer"].bias is None
    (stop,) = objects.keywords_for(
        Trainer, {"callbacks": "[{'class_path': 'EarlyStopping', 'init_args': {'monitor': 'no', 'strict': 'no'}}]"}
    )["callbacks"]
    assert (stop.monitor, stop.strict) == ("no", False)


@pytest.mark.parametrize("reference", ["jsno:Net", "json.decodr:Net", "json:JSONDecodr"])
def test_a_mistyped_reference_is_named_in_full(reference):
    with pytest.raises(ConfigurationError, match=f"model.*'{reference}'.*Did you mean"):
        building.resolve(reference, "model")
