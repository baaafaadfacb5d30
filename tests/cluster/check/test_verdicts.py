"""A check refuses results that are wrong, and a store that a node cannot use."""

import math

import pytest
import torch

from airflow_provider_rayxla.cluster.check import verdicts
from airflow_provider_rayxla.cluster.check.worker import store_problem
from airflow_provider_rayxla.errors import JobFailedError, ReplicaError
from airflow_provider_rayxla.protocol.check import CheckSpec
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store.backends.storage import Storage

WEIGHT = torch.tensor([0.5, 1.0])


@pytest.mark.parametrize("wrong", [[0.5, 1.001], [0.5, math.nan], [0.5], [WEIGHT.tolist()]])
def test_other_weights_fail(wrong):
    with pytest.raises(ReplicaError, match="differ from a single process's"):
        verdicts.of_weights(torch.tensor(wrong), WEIGHT)
    with pytest.raises(ReplicaError, match="differ from an unbroken run's"):
        verdicts.of_resume(7, torch.tensor(wrong), WEIGHT)


def test_a_resume_is_called_exact_only_if_it_is():
    assert verdicts.of_resume(7, WEIGHT, WEIGHT).endswith("bit for bit.")
    assert verdicts.of_resume(7, WEIGHT.nextafter(torch.tensor(2.0)), WEIGHT).endswith("within 1.2e-07.")


def test_a_job_that_started_over_has_not_resumed():
    with pytest.raises(JobFailedError, match="started over"):
        verdicts.of_resume(None, WEIGHT, WEIGHT)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({}, "counted None rows"),
        ({"val_loss": 2.0, "val_rows": 20.0}, "counted 20.0 rows, but there are 19"),
        ({"val_loss": 2.01, "val_rows": 19.0}, "loss is 2.01, but a single process gets 2.0"),
        ({"val_loss": None, "val_rows": 19.0}, "loss is None"),
    ],
)
def test_a_wrong_validation_fails(metrics, message):
    with pytest.raises(ReplicaError, match=message):
        verdicts.of_validation(metrics, 2.0, 19)


def test_a_node_must_see_the_heads_files_and_get_conditional_writes(tmp_path):
    class Overwriting(Storage):
        def create(self, uri, data):
            self.write(uri, data)
            return True

    check = CheckSpec(Shape("cpu"), str(tmp_path))
    assert (store_problem(Storage(), check), list(tmp_path.iterdir())) == ("it is not shared with the head", [])

    Storage().write(check.findings_uri, b"{}")
    assert store_problem(Storage(), check) is None
    assert "ignores conditional writes" in store_problem(Overwriting(), check)
