import argparse
import enum
import functools
import os
import pickle
import subprocess
import zipfile
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from airflow_provider_rayxla.checkpoints.reading import read_checkpoint, read_tensors
from airflow_provider_rayxla.protocol.errors import FormatError


class Mode(enum.Enum):
    FAST = 1


class Settings:
    class Nested:
        def __init__(self):
            self.width = 3

    def __init__(self):
        self._content, self._metadata = {"parent": self, "inner": Settings.Nested()}, (Mode, list[int], int | None)

    def method(self): ...


class Table(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.note = "an attribute"


class Layers(list): ...


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def save(tmp_path):
    def save(name="model.ckpt", **content):
        torch.save({"state_dict": {"weight": torch.arange(3.0)}, **content}, tmp_path / name)
        return tmp_path / name

    return save


OBJECTS = {
    "namespace": argparse.Namespace(lr=0.1),
    "path": Path("data"),
    "enum": {Mode.FAST: {Mode.FAST}},
    "partial": functools.partial(torch.optim.Adam, lr=0.1),
    "module": torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU()),
    "function": torch.nn.functional.relu,
    "settings": Settings(),
    "method": Settings().method,
    "table": Table(a=1),
    "lists": [Layers([1]), Layers([1, 2]), Layers(), deque([1, 2])],
    "builtins": [range(3), frozenset({1}), slice(1), b""],
    "numpy": [np.array([Mode.FAST]), np.datetime64("2026-01-01"), np.zeros(1, "i4,O"), np.random.default_rng(0)],
}


@pytest.mark.parametrize("name", OBJECTS)
def test_a_checkpoint_with_objects_among_its_hyperparameters_loads(save, name):
    content = read_checkpoint(save(hyper_parameters={"odd": OBJECTS[name], "lr": 0.1}), "m.ckpt")

    assert (content["state_dict"]["weight"].tolist(), content["hyper_parameters"]["lr"]) == ([0, 1, 2], 0.1)


def test_the_numbers_in_a_callbacks_state_are_kept_and_what_is_left_out_is_named(save, caplog):
    scalars = [np.float64(0.25), np.float32(2), np.int64(2**60), np.bool_(True), np.str_("a"), np.str_("")]
    arrays = [np.arange(6, dtype=">i4").reshape(2, 3).T, np.zeros(0), np.array(["a", "bc"])]
    items = [Table(a=1), defaultdict(list, a=[1]), Layers([1, 2])]

    state = read_checkpoint(save(callbacks=[scalars, arrays, items]), "m.ckpt")["callbacks"]

    assert [(type(one), one) for one in state[0]] == [(type(one), one) for one in scalars]
    assert [one.tolist() for one in pickle.loads(pickle.dumps(state[1]))] == [one.tolist() for one in arrays]
    assert state[2] == items
    assert "m.ckpt refers to code" in caplog.text and "collections.defaultdict" in caplog.text


def pickled_call(marker):
    return pickle.dumps(Call(open, marker, "w"))


@pytest.mark.parametrize(
    "craft",
    [
        lambda marker: Call(Path.touch, Path(marker)),
        lambda marker: Call(open, marker, "w"),
        lambda marker: Call(eval, f"open({marker!r}, 'w')"),
        lambda marker: Call(subprocess.call, ["touch", marker]),
        lambda marker: Call(torch.save, 1, marker),
        lambda marker: Call(pickle.loads, pickled_call(marker)),
        lambda marker: Call(torch.storage._load_from_bytes, pickled_call(marker)),
        lambda marker: Call(torch._tensor._rebuild_from_type_v2, open, torch.Tensor, (marker, "w"), {}),
        lambda marker: Call(os.mkdir, marker),
    ],
)
def test_a_crafted_checkpoint_runs_nothing(save, tmp_path, craft):
    path = save(hyper_parameters=craft(str(tmp_path / "marker")))

    try:
        assert read_checkpoint(path, "m.ckpt")["hyper_parameters"] == {}
    except FormatError as error:
        assert "m.ckpt is not a Lightning checkpoint that can be read safely" in str(error)
    assert not (tmp_path / "marker").exists()


def test_a_name_that_leads_through_torch_to_another_module_runs_nothing(save, tmp_path):
    """Under protocol 4, pickle follows the dots in a name."""
    with zipfile.ZipFile(save()) as source, zipfile.ZipFile(tmp_path / "crafted.ckpt", "w") as crafted:
        marker = str(tmp_path / "marker").encode()
        call = b"ctorch\nserialization.io.open\nX" + len(marker).to_bytes(4, "little") + marker + b"X\1\0\0\0w\x86R"
        for name in source.namelist():
            data = b"\x80\x04}X\x0a\0\0\0state_dict" + call + b"s." if name.endswith("data.pkl") else source.read(name)
            crafted.writestr(name, data)

    with pytest.warns(UserWarning, match="pickle protocol 4"):
        assert read_checkpoint(tmp_path / "crafted.ckpt", "m.ckpt") == {"state_dict": {}}
    assert not (tmp_path / "marker").exists()


def test_what_torch_refuses_outright_is_an_error_with_the_way_out(save, tmp_path):
    with pytest.raises(FormatError, match=r"^m\.ckpt .* safely: .*posix\.getcwd .* blocked\. If you trust it"):
        read_checkpoint(save(hyper_parameters=os.getcwd), "m.ckpt")
    for data in (b"", b"text", b"hello", save().read_bytes()[:200]):
        (tmp_path / "other").write_bytes(data)
        with pytest.raises(FormatError, match=r"^m\.ckpt is not a Lightning checkpoint"):
            read_checkpoint(tmp_path / "other", "m.ckpt")


def test_stand_ins_reach_neither_other_reads_nor_the_host_program(save):
    path, before = save(hyper_parameters=[Table(a=1), Layers([1, 2])]), set(torch.serialization.get_safe_globals())

    def read(_):
        with pytest.raises(pickle.UnpicklingError):
            read_tensors(path, ".pt")
        return read_checkpoint(path, "m.ckpt")["hyper_parameters"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(20))) == [[{"a": 1}, [1, 2]]] * 20
    assert set(torch.serialization.get_safe_globals()) == before
