"""A check's workers on groups of plain processes, for the shapes and formats that no whole check here covers."""

import subprocess
import sys
import uuid
from types import SimpleNamespace
from unittest import mock

import pytest

from airflow_provider_rayxla.cluster.check import training
from airflow_provider_rayxla.protocol.check import ON_PURPOSE, STEPS, CheckSpec, Node
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support.ranks import RankError
from tests.support.training import RecordingLink


def work(trainings, forgets_momentum):
    from airflow_provider_rayxla.cluster.check import model, worker

    link, passed = RecordingLink(0), {}
    link.post = lambda kind, content: kind == "passed" and passed.update([content])
    forget = {"on_train_start": lambda self: self.trainer.optimizers[0].state.clear()} if forgets_momentum else {}
    with (
        mock.patch.multiple(worker, ray=SimpleNamespace(get=bool), this_node=lambda: Node("id", "host", {})),
        mock.patch.object(model, "Model", type("Model", (model.Model,), forget)),
    ):
        try:
            worker.work(link, trainings)
        except RuntimeError as error:
            passed["fail"] = str(error)
    return passed


@pytest.fixture
def job(groups, tmp_path):
    """`job(...)` runs one of a check's jobs on one worker with four devices, and gives the steps that passed."""
    strategy, ranks = groups("fsdp-4-devices")

    def run(*, forgets_momentum=False, **options):
        check = CheckSpec(Shape("xla-cpu", 1, 4, strategy), str(tmp_path), **options)
        Storage().write(check.findings_uri, b"{}")
        trainings = training.prepare(Storage(), JobSpec("check", uuid.uuid4().hex, {}, TaskRef("d", "r", "t")), check)
        return ranks.run(work, trainings, forgets_momentum)[0]

    return run


def test_a_mesh_passes_with_sharded_checkpoints(job, tmp_path):
    passed = job(checkpoint_format="sharded") | job(checkpoint_format="sharded", resumes=True)

    assert tuple(passed) == STEPS[:-1]
    assert passed["validate"].startswith("Each of 35 rows counted once")
    assert passed["fail"] == ON_PURPOSE
    assert passed["resume"] == "A new job went on from step 7 to an unbroken run's weights, bit for bit."
    assert {path.suffixes[0] for path in tmp_path.glob("runs/*/checkpoints/*.json")} == {".sharded"}


def test_a_resume_that_loses_the_optimizers_state_fails(job):
    job()

    with pytest.raises(RankError, match="Resumed from step 7, the weights differ from an unbroken run's"):
        job(resumes=True, forgets_momentum=True)


def compare_with_faults():
    import torch

    from airflow_provider_rayxla.cluster.check import operations

    faults = {
        "gelu": lambda x, w, ids: x * (1.01 if x.is_xla else 1),
        "relu": lambda x, w, ids: x + (x - x.detach()) * x.is_xla,
        "pad": lambda x, w, ids: x.view(7 if x.is_xla else 64),
    }
    with mock.patch.dict(operations.OPERATIONS, faults):
        operations.compare(torch.device("xla"), 1e-4)


def test_operations_whose_values_or_gradients_differ_are_named(groups):
    with pytest.raises(RankError, match=r"0.0001: pad raises .*; relu is off by 1.0e\+00; gelu is off by 1.0e-02\. Do"):
        groups("fsdp-4-devices")[1].run(compare_with_faults)


def test_the_driver_imports_no_torch():
    script = "import sys, airflow_provider_rayxla.cluster.check.job; sys.exit('torch' in sys.modules)"

    subprocess.run([sys.executable, "-c", script], check=True)
