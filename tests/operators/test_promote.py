"""Promotion and rollback through the real scheduler. Their rules are in tests/store/models/test_promotion.py."""

import pytest

from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import publish
from tests.support.tasks import Task


@pytest.fixture
def scored(s3, store):
    def result(score):
        uri = f"{store}/runs/r/checkpoints/0001-000001-step-{score}.ckpt"
        publish(Store(Storage(s3.client), store), uri, step=score)
        return {"checkpoint_uri": uri, "metrics": {"score": score}, "dataset_uri": "d", "split": "test"}

    return result


def test_a_retry_returns_its_own_entry_and_emits_its_event_and_a_rejection_emits_none(airflow, s3, store, scored):
    model = {"store": store, "model_name": store.rpartition("/")[2]}
    first = Task(airflow, "PromoteCheckpointOperator", candidate=scored(5), **model).result()
    # These fail once after they have written their entry.
    promotion = Task(
        airflow, "PromoteCheckpointOperator", retried=True, fail_once=True, candidate=[scored(4), scored(3)], **model
    )
    assert promotion.result(try_number=2)["version"] == 2
    rollback = Task(airflow, "RollbackModelOperator", retried=True, fail_once=True, **model)
    assert rollback.result(try_number=2) == {
        "checkpoint_uri": first["checkpoint_uri"],
        "previous_checkpoint_uri": scored(3)["checkpoint_uri"],
        "version": 3,
    }

    skipped = Task(airflow, "PromoteCheckpointOperator", candidate=scored(6), **model)
    promotion.clear()
    failed = Task(airflow, "PromoteCheckpointOperator", retried=True, candidate=scored(6), on_reject="fail", **model)

    assert "score 6 against the champion's 5" in skipped.wait("skipped").log()
    assert "was rolled back" in promotion.wait("skipped", try_number=3).log()
    assert failed.error()["type"] == "RejectedError"
    assert len(Alias(Store(Storage(s3.client), store), model["model_name"], "production").history()) == 3
    query = {"name_pattern": f"{model['model_name']}@production", "order_by": "timestamp"}
    own = [event["extra"] for event in airflow.api.get("/assets/events", params=query).json()["asset_events"]]
    assert [(extra["action"], extra["metrics"]["score"]) for extra in own] == [
        ("promote", 5),
        ("promote", 3),
        ("rollback", 5),
    ]
