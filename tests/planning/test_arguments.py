"""Templates give text; the operators and the cluster turn it back."""

from datetime import timedelta
from types import SimpleNamespace

import lightning
import pytest

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.arguments import Arguments
from airflow_provider_rayxla.usercode import building


@pytest.mark.parametrize(
    ("convert", "given", "expected"),
    [
        (arguments.as_int, "4", 4),
        (
            lambda name, value: Arguments(SimpleNamespace(**{name: value})).optional(name, arguments.as_int),
            "None",
            None,
        ),
        (arguments.as_bool, "False", False),
        (arguments.as_bool, "no", False),
        (arguments.as_bool, " On", True),
        (arguments.as_seconds, "1 day, 0:01:30", 86490),
        (arguments.as_seconds, timedelta(minutes=2), 120),
        (arguments.as_dict, "{'a': None, 'b': (1,)}", {"a": None, "b": [1]}),
        (arguments.as_names, "['a', 'b']", ["a", "b"]),
    ],
)
def test_rendered_text_is_converted(convert, given, expected):
    assert convert("x", given) == expected


@pytest.mark.parametrize(
    ("convert", "given"),
    [
        (arguments.as_int, 2.5),
        (arguments.as_int, True),
        (arguments.as_int, "0"),
        (arguments.as_bool, "maybe"),
        (arguments.as_seconds, -1),
        (arguments.as_dict, {"a": {1: 2}}),
        (arguments.as_dict, {"a": object()}),
        (arguments.as_dict, {"a": float("nan")}),
        (arguments.as_reference, "model.Model"),
    ],
)
def test_a_bad_value_is_refused_by_name(convert, given):
    with pytest.raises(ConfigurationError, match=r"^the_argument"):
        convert("the_argument", given)


def test_keywords_are_converted_by_the_annotation_or_default_of_their_parameter():
    def model(hidden: int, name: str, lr=0.1, tied: bool | None = None, free=None):
        pass

    given = {"hidden": "64", "name": "7", "lr": "1e-3", "tied": "False", "free": "5"}

    assert building.keywords_for(model, given, "x") == {**given, "hidden": 64, "lr": 0.001, "tied": False}
    assert building.keywords_for(lightning.Trainer, {"max_epochs": "3"}, "x") == {"max_epochs": 3}


def test_an_unknown_keyword_is_refused_with_the_near_names():
    with pytest.raises(ConfigurationError, match=r"no keyword 'max_epoch'.*Did you mean 'max_epochs'"):
        building.keywords_for(lightning.Trainer, {"max_epoch": 3}, "trainer_kwargs")
