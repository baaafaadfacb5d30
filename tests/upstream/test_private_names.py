"""The list of upstream's private names is complete, holds for the tested versions, and finds a name that is gone."""

import ast
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from lightning.pytorch.loops import _TrainingEpochLoop

import airflow_provider_rayxla
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.devices.base import Group, Worker
from airflow_provider_rayxla.devices.versions import TESTED
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.strategies.xla import config
from airflow_provider_rayxla.upstream import private_names

PACKAGE = Path(airflow_provider_rayxla.__file__).parent
# Python's and PyTorch's, which Lightning happens to have too.
NAMESAKES = {"_exit", "_version"}
PRIVATE = re.compile(r"_[A-Za-z]\w*")
OWNERS = [owner for owners in private_names.OWNERS.values() for owner in owners]
LISTED = {name for owner in OWNERS for name in re.findall(r"\w+", f"{owner.path} {owner.names}")}


def gone_from_torch_xla():
    return private_names.gone("torch-xla")


@pytest.mark.parametrize("library", ["lightning", "ray", "torch", "torchmetrics"])
def test_the_tested_versions_have_every_name(library):
    assert private_names.gone(library) == []


def test_the_tested_torch_xla_has_every_name(groups):
    assert groups("ddp-2-workers")[1].run(gone_from_torch_xla) == [[], []]


def test_the_tested_versions_are_those_that_the_tests_install():
    pins = (PACKAGE.parent / "constraints.txt").read_text().splitlines()

    assert {f"{name}=={version}" for name, version in TESTED.items()} <= set(pins)


def overridden_in(tree):
    """The methods that the subclasses of Lightning's loops define."""
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    subclasses = [node for node in classes if any(getattr(base, "id", "").endswith("Loop") for base in node.bases)]
    return {member.name for node in subclasses for member in node.body if isinstance(member, ast.FunctionDef)}


def names_in(tree):
    """Private names that the code takes from another object or module, and those that it makes its own."""
    used, own = set(), set()
    pieces = {piece for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for piece in node.values}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            (own if getattr(node.value, "id", None) == "self" else used).add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # A piece of an f-string, as in f"{split}_dataloader", may be the end of a name.
            used.update(node.value.split(".")[node in pieces :][-1:])
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith(PACKAGE.name):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.FunctionDef):
            own.add(node.name)
    return set(filter(PRIVATE.fullmatch, (used - own) | overridden_in(tree)))


def defined_in(*folders):
    text = "\n".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    return set(re.findall(r"(?:def |class |self\.|trainer\.)(_[A-Za-z]\w*)", text))


def test_every_private_name_that_the_package_uses_is_listed():
    lightning, ray, xla = (Path(find_spec(name).origin).parent for name in ("lightning", "ray", "torch_xla"))
    upstream = defined_in(lightning, ray / "train" / "v2", xla / "_internal")
    folders = ("checkpoints", "cluster", "distributed", "models", "strategies", "upstream", "usercode")
    files = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py") if path.stem != "private_names"]

    used = {name: path.name for path in files for name in names_in(ast.parse(path.read_text()))}
    # torch-xla's compiled module has no source to search, so all that its users take counts as its own.
    upstream |= {
        name for path in files if "_XLAC" in path.read_text() for name in names_in(ast.parse(path.read_text()))
    }

    assert {"_layer_sync", "_log_device_info", "_on_before_fetch"} <= used.keys() & upstream
    assert {name: file for name, file in used.items() if name in upstream - LISTED - NAMESAKES} == {}


@pytest.mark.parametrize("module", ["pytorch", "pytorch_xla", "pytorch_xla_fixes", "torchmetrics"])
def test_every_private_name_of_pytorch_is_listed(module):
    assert names_in(ast.parse((PACKAGE / "upstream" / f"{module}.py").read_text())) - LISTED == set()


def test_the_strategies_and_the_exchanges_use_no_private_name():
    files = [path for folder in ("distributed", "strategies") for path in (PACKAGE / folder).rglob("*.py")]
    used = {name for path in files for name in names_in(ast.parse(path.read_text()))}

    assert used & LISTED == set()


def test_a_method_that_is_only_replaced_is_named_when_it_is_gone(monkeypatch):
    monkeypatch.delattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor")

    with pytest.raises(ConfigurationError) as raised:
        private_names.require(["lightning"])

    assert raised.value.message == (
        "lightning 2.6.6 has no lightning.pytorch.loops._TrainingEpochLoop._broadcast_sigterm_tensor, which "
        "airflow-provider-rayxla relies on. Install lightning==2.6.6, the version that is tested."
    )


def test_an_attribute_of_instances_is_gone_once_no_method_sets_it(monkeypatch):
    class Renamed:
        def __init__(self, other):
            self._scheduler_state, self._batches = None, other._accumulate_grad_batches

    monkeypatch.setattr("lightning.pytorch.callbacks.StochasticWeightAveraging", Renamed)

    assert private_names.gone("lightning") == [
        "lightning.pytorch.callbacks.StochasticWeightAveraging._accumulate_grad_batches"
    ]


def test_a_class_or_module_that_is_gone_is_named(monkeypatch):
    monkeypatch.delattr("lightning.pytorch.loops._FitLoop")
    monkeypatch.setitem(sys.modules, "ray._private.accelerators.tpu", None)

    assert private_names.gone("lightning") == ["lightning.pytorch.loops._FitLoop"]
    assert private_names.gone("ray", get_device("tpu")) == ["ray._private.accelerators.tpu"]
    assert private_names.gone("ray", get_device("gpu")) == []


@pytest.mark.parametrize(
    ("name", "library"),
    [("lightning.fabric.utilities.data._set_sampler_epoch", "lightning"), ("torch._C._swap_tensor_impl", "torch")],
)
def test_no_worker_starts_without_a_name(monkeypatch, name, library):
    monkeypatch.setattr(process, "_place", process.Place(get_device("cpu"), Group((Worker(0),)), 0))
    monkeypatch.setattr(process.gc, "freeze", lambda: None)
    monkeypatch.delattr(name)

    with pytest.raises(ConfigurationError, match=rf"has no {re.escape(name)}, .* {library}=={TESTED[library]}"):
        process.start()


@pytest.fixture
def worker_on_a_later_ray(monkeypatch):
    worker = Worker(0, versions={**TESTED, "ray": "2.70.0"})
    monkeypatch.setattr(process, "_place", process.Place(get_device("xla-cpu"), Group((worker,)), 0))
    monkeypatch.setattr(process.gc, "freeze", lambda: None)
    monkeypatch.delattr("ray.train.v2.api.data_parallel_trainer.DataParallelTrainer._create_default_callbacks")


def test_a_worker_on_an_untested_version_does_not_start_without_a_name(worker_on_a_later_ray):
    with config.WorkerConfig("xla-cpu").train_func_context():
        assert process.current().problem

    with pytest.raises(ConfigurationError, match=r"has no .*\._create_default_callbacks, .* ray==2\.61\.0"):
        process.start()


def test_the_backend_on_its_own_warns_and_refuses_too(worker_on_a_later_ray):
    with (
        pytest.warns(UserWarning, match=r"private names of ray 2\.70\.0"),
        pytest.raises(ConfigurationError, match="_create_default_callbacks"),
        config.XLAConfig("xla-cpu").train_func_context(),
    ):
        pass
