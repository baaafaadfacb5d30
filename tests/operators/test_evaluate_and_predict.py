"""A model always sees data prepared as it was in its training."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.errors import ConfigurationError, DataError
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.planning.arguments import Arguments
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.planning.trained_model import TrainedModel
from tests.support.checkpoints import metadata
from tests.support.data import points, write_files

SPLITS = {"train": 0.5, "test": 0.5}


def trained_on(dataset, runtime_env=None):
    record = metadata(recipe=dataset.record.recipe, dataset_uri=dataset.uri, contract=dataset.record.contract)
    inputs = Inputs(
        Arguments(SimpleNamespace(allow_changed_model=False, allow_unmatched_rows=False)),
        Environment(Path(), runtime_env or {}),
        dataset.store,
        None,
        None,
        None,
    )
    return TrainedModel(
        inputs, Checkpoint(dataset.store.storage, dataset.store.uri("runs/r/checkpoints/c.ckpt"), record)
    )


@pytest.fixture
def dataset(preprocess, raw, tmp_path):
    write_files(tmp_path / "code", {"t.py": "def times(frame, by):\n    return frame * by"})
    raw("a.csv", points(20))

    def make(by, **arguments):
        given = {"source": raw.prefix, "transform": "t:times", "transform_kwargs": {"by": by}, "splits": SPLITS}
        return preprocess.open(preprocess(**{**given, **arguments}))

    return make


def test_rows_are_taken_as_they_are_or_from_the_cache_or_prepared_by_the_job(dataset, raw):
    old, new = dataset(1), dataset(2)
    model = trained_on(old)

    assert model.rows_of(old, ["test"]).dataset is old
    assert model.rows_of(new, ["test"]).dataset.uri == old.uri
    raw("b.csv", points(20, 1))
    request = model.rows_of(dataset(2), ["test"]).request
    assert (request.recipe.preparation.transform.kwargs, len(request.files)) == ({"by": 1}, 2)


def test_sources_that_have_changed_or_gone_are_named(dataset, raw):
    model = trained_on(dataset(1))
    added = [raw(name, points(5, 1)) for name in ("b.csv", "c.csv")]
    new = dataset(2)
    raw("b.csv", points(6))
    new.store.storage.delete(added[1:])

    with pytest.raises(DataError, match=r"b.csv \(changed\), .*c.csv \(gone\)"):
        model.rows_of(new, ["test"])


def test_the_transforms_variables_must_be_given_again(dataset):
    variables = {"env_vars": {"SALT": "1"}}
    old, new = dataset(1, runtime_env=variables), dataset(2)

    assert trained_on(old, variables).rows_of(new, ["test"]).dataset.uri == old.uri
    with pytest.raises(ConfigurationError, match="SALT"):
        trained_on(old).rows_of(new, ["test"])
