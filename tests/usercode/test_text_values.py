"""Templates give text, which the user's parameters get as what they ask for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Optional

import pytest
import torch
from lightning import LightningModule, Trainer

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import building, objects
from airflow_provider_rayxla.usercode.batching import make_collate
from tests.usercode.test_archived_code import metadata

FLAGS = [bool, Optional[bool], bool | None, "bool", "Optional[bool]", Optional["bool"], Annotated[bool, "a note"]]  # noqa: UP045


def received(hint, value):
    def function(it, other):
        pass

    function.__annotations__ = {"it": hint, "other": "only_for_type_checking.Name[int]"}
    return building.keywords_for(function, {"it": value, "other": "1"}, "fit_kwargs")["it"]


@pytest.mark.parametrize("hint", [*FLAGS, bool | str, bool | Literal["warn"]], ids=str)
def test_every_spelling_of_a_flag_is_understood(hint):
    assert all(received(hint, text) is False for text in ("no", "No", "FALSE", "off", "0", "n", "f", " false\n"))
    assert all(received(hint, text) is True for text in ("yes", "True", "ON", "1", "y", "t"))


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (bool | None, "None", None),
        (str | None, "None", None),
        (str | None, "none", "none"),
        (int | None, "", None),
        (int, "1e3", 1000),
        (int, str(2**63 + 1), 2**63 + 1),
        (float, "1", 1.0),
        (int | float, "1.0", 1.0),
        (int | str, "7", "7"),
        (str, "no", "no"),
        (Path | None, "12", "12"),
        (bool | Literal["warn"], "warn", "warn"),
        (Literal[16, 32], "16", 16),
        (list[int], ["1", 2], [1, 2]),
        ("list[int] | None", "[1, '2']", [1, 2]),
        (tuple[float, bool], "(0.9, 'no')", [0.9, False]),
        (list[str], ["1", "no"], ["1", "no"]),
        (dict[str, list[bool]], {"a": ["no"]}, {"a": [False]}),
        (dict, "{'a': 1}", {"a": 1}),
    ],
    ids=str,
)
def test_text_becomes_what_the_annotation_says(hint, given, expected):
    assert repr(received(hint, given)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "given"),
    [
        *((hint, "maybe") for hint in FLAGS),
        *((bool, text) for text in ("", "None", "2")),
        *((int, text) for text in ("2.5", "1,000", "inf", "None")),
        (float, "0,1"),
        (list[int], "1, 2"),
        (list[int], ["1", "x"]),
    ],
    ids=str,
)
def test_text_that_does_not_fit_is_refused_by_name(hint, given):
    with pytest.raises(ConfigurationError, match=r"^fit_kwargs\['it'\].* but must be"):
        received(hint, given)


def defaults(columns, bias=True, dropout=0, sizes=(8, 4), limit=None, language="en", *, training=None, rng=None):
    return bias, dropout, sizes, limit, language


def test_a_default_stands_in_for_an_annotation():
    given = {"bias": "no", "dropout": "0.5", "sizes": ["2"], "limit": "None", "language": "no"}

    collate = make_collate(ModelSpec("m:M", collate=f"{__name__}:defaults", collate_kwargs=given))

    assert collate({}) == (False, 0.5, [2], None, "no")


@pytest.mark.parametrize("given", [{"bias": "nope"}, {"dropout": "0,5"}, {"limit": "False"}], ids=str)
def test_text_without_an_annotation_is_refused_where_it_would_mislead(given):
    with pytest.raises(ConfigurationError, match=rf"collate_kwargs\['{min(given)}'\]"):
        make_collate(ModelSpec("m:M", collate=f"{__name__}:defaults", collate_kwargs=given))


def test_a_base_class_says_what_is_passed_on_to_it():
    @dataclass
    class Base:
        bias: "bool"

    class Derived(Base):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

    assert building.keywords_for(Derived, {"bias": "no"}, "x") == {"bias": False}


def test_the_trainers_keywords_are_converted():
    given = {"deterministic": "no", "logger": "off", "max_epochs": "None", "precision": "bf16-mixed"}

    converted = objects.keywords_for(Trainer, given)

    assert converted == {**given, "deterministic": False, "logger": False, "max_epochs": None}


def test_a_fitted_state_is_never_converted():
    def transform(batch, state: dict[str, int]):
        pass

    state = {"a": "007"}

    assert building.keywords_for(transform, {}, "transform_kwargs", 1, ready={"state": state})["state"] is state


class Model(LightningModule):
    def __init__(self, settings, bias: bool):
        super().__init__()
        self.settings, self.layer = settings, torch.nn.Linear(1, 1, bias=bias)


def test_a_checkpoint_of_an_earlier_release_loads_with_the_values_that_it_was_trained_with(tmp_path):
    given = {"settings": {"class_path": "torch.nn.ReLu"}, "bias": "no"}
    store, file = Store(Storage(), str(tmp_path / "store")), tmp_path / "model.ckpt"
    torch.save({"state_dict": Model(**given).state_dict()}, file)
    record = metadata(
        model=f"{__name__}:Model", code_uri=None, model_kwargs=given, object_args={}, lenient_arguments=True
    )
    published = Checkpoint.publish(store, file, store.uri("runs", "old", "model.ckpt"), record)

    model = open_checkpoint(published.uri).load_model()

    assert model.settings == given["settings"] and model.layer.bias is not None
