"""`delay@production:3` and `as_of`."""

from dataclasses import replace
from datetime import UTC, date, datetime

import pytest

from airflow_provider_rayxla import RayXLAEvaluateOperator, open_checkpoint
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import next_entry, publish
from tests.support.planning import plan_of, recording


@pytest.fixture
def uris(tmp_path):
    """The checkpoints of the versions 1 to 3, which were promoted at noon on the 1st, 2nd and 3rd of March."""
    store, found = Store(Storage(), str(tmp_path)), []
    for day in (1, 2, 3):
        found.append(publish(store, store.uri("runs", f"day-{day}", "checkpoints", "model.ckpt")))
        at = datetime(2026, 3, day, 12, tzinfo=UTC).timestamp()
        Alias(store, "m", "production").append(lambda old, at=at: replace(next_entry(old, found[-1]), created_at=at))
    return found


@pytest.mark.parametrize(
    ("name", "as_of", "version"),
    [
        ("m@production", None, 3),
        ("m@production:1", None, 1),
        ("m@production", "2026-03-02", 1),
        ("m@production", date(2026, 3, 3), 2),
        ("m@production", "2026-03-02 12:00:00+00:00", 2),
        ("m@production", "2026-03-02T12:30+01:00", 1),
        ("m@production", datetime(2030, 1, 1), 3),
    ],
)
def test_a_number_or_a_time_chooses_the_version(uris, tmp_path, name, as_of, version):
    assert open_checkpoint(name, store=tmp_path, as_of=as_of).uri == uris[version - 1]


def evaluation(folder, **arguments):
    operator = recording(RayXLAEvaluateOperator)(
        task_id="t", store=str(folder), aws_conn_id=None, device="cpu", **arguments
    )
    return plan_of(operator, Environment.of(folder, None, {}))


@pytest.mark.parametrize(
    ("name", "as_of", "words"),
    [
        ("m@production:4", None, "has the versions 1 to 3"),
        ("m@production:0", None, "has the versions 1 to 3"),
        ("m@production:latest", None, "must end in the number of a version"),
        ("m@prodution:1", None, "Nothing was promoted to m@prodution.*m@production"),
        ("m@production", "2026-03-01", "its first version was promoted at 2026-03-01T12:00"),
        ("m@production", "yesterday", "as_of is 'yesterday', but must be an ISO date"),
        ("m@production:1", "2026-03-05", "names one checkpoint already"),
        ("/runs/one/model.ckpt", "2026-03-05", "names one checkpoint already"),
    ],
)
def test_what_names_no_version_is_refused(uris, tmp_path, name, as_of, words):
    with pytest.raises(ConfigurationError, match=words):
        open_checkpoint(name, store=tmp_path, as_of=as_of)
    with pytest.raises(ConfigurationError, match=words):
        evaluation(tmp_path, checkpoint=name, as_of=as_of)


def test_missing_ok_covers_a_time_before_the_first_promotion_but_not_a_wrong_number(uris, tmp_path):
    options = {"checkpoint": "m@production", "missing_ok": True}

    assert evaluation(tmp_path, **options, as_of="2026-03-01").ready.checkpoint_uri is None
    assert evaluation(tmp_path, **options, as_of="2026-03-03").spec.checkpoint_uri == uris[1]
    with pytest.raises(ConfigurationError, match="There is no m@production:9"):
        evaluation(tmp_path, checkpoint="m@production:9", missing_ok=True)
