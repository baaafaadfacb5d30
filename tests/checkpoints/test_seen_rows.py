"""A score on rows that a model was trained on must not decide. The rows' own ids say whether there are such rows."""

import time
import uuid
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_rayxla import PromoteCheckpointOperator, RayXLATrainOperator
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.seen_rows import why_seen
from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.pruning.survey import Survey
from tests.released.task_instance import TaskInstance
from tests.support.checkpoints import metadata, promote, publish
from tests.support.data import write_files
from tests.support.planning import files_of, plan_of, recording
from tests.support.tables import Delta

pytestmark = pytest.mark.directory_store

HALVES = {"splits": {"train": 0.5, "test": 0.5}}


def day(number):
    ids = range(100 * number, 100 * number + 40)
    return pd.DataFrame({"id": ids, "user": [id % 23 for id in ids], "at": f"2026-01-{number:02}"})


def by_time(train, test, end):
    starts = {"train": train and f"2026-01-{train:02}", "test": f"2026-01-{test:02}", "later": f"2026-01-{end:02}"}
    return {"split_time_by": "at", "splits": starts}


class Models:
    """Checkpoints as the training operator plans them. `ids` has the rows that each was trained on."""

    def __init__(self, preprocess, raw):
        self.preprocess, self.raw, self.storage, self.ids = preprocess, raw, preprocess.storage, {}
        self.days = {number: raw(f"{number}.csv", day(number)) for number in range(1, 6)}

    def dataset(self, source, **arguments):
        def files(days):
            return [self.days.get(one, one) for one in days]

        listed = {split: files(days) for split, days in source.items()} if isinstance(source, dict) else files(source)
        return self.preprocess.open(self.preprocess(source=listed, **arguments))

    def _run(self, kind, **arguments):
        operator = recording(kind)(task_id="task", **self.preprocess.defaults, **arguments)
        operator.store_connection.storage = self.storage
        return operator

    def train(self, dataset, *, released=False, **start):
        given = {"model": "installed:Model", "collate": "installed:collate", "device": "cpu", "global_batch_size": 2}
        operator = self._run(RayXLATrainOperator, dataset=dataset.uri, **given, **start)
        plan = plan_of(operator, Environment.of(Path(), None, {}))
        files_of(operator, plan)
        uri = dataset.store.uri("runs", uuid.uuid4().hex, "checkpoints", "0001-000001-step-1.ckpt")
        rows_uri = None if released else plan.spec.training_rows_uri
        record = {"dataset_uri": dataset.uri, "recipe": dataset.record.recipe, "training_rows_uri": rows_uri}
        self.ids[uri] = set(dataset.to_arrow("train")["id"].to_pylist()).union(*map(self.ids.get, start.values()))
        return publish(dataset.store, uri, **record, **start)

    def has_seen(self, uri, dataset, split="test"):
        cause = why_seen(self.storage, Checkpoint.open(self.storage, uri).record, dataset.uri, dataset.record, split)
        assert bool(cause) == bool(self.ids[uri].intersection(dataset.to_arrow(split)["id"].to_pylist())), cause
        return bool(cause)

    def promote(self, candidate, **arguments):
        operator = self._run(PromoteCheckpointOperator, model_name="m", metric="loss", candidate=candidate, **arguments)
        return TaskInstance(self.preprocess.folder, "run").execute(operator)


@pytest.fixture
def models(preprocess, raw):
    return Models(preprocess, raw)


CASES = {
    "a growing hash split": (([1], HALVES), ([1, 2], HALVES), False),
    "a test share that shrinks": (([1], HALVES), ([1], {"splits": {"train": 0.7, "test": 0.3}}), False),
    "a test share that grows": (([1], HALVES), ([1], {"splits": {"train": 0.1, "test": 0.9}}), True),
    "another hash": (([1], HALVES), ([1, 2], {**HALVES, "split_hash_by": "user"}), True),
    "other columns in the hash": (([1], HALVES), ([1], {**HALVES, "read_options": {"columns": ["id"]}}), True),
    "another hash of other files": (([1], HALVES), ([2], {**HALVES, "split_hash_by": "user"}), False),
    "a hold-out file": (([1], HALVES), ({"test": [2]}, {}), False),
    "a hold-out that was trained on": (([1], HALVES), ({"test": [1, 2]}, {}), True),
    "a hash of a whole training file": (([1], {}), ([1], HALVES), True),
    "files that roll on": (({"train": [1], "test": [2]}, {}), ({"train": [2], "test": [3]}, {}), False),
    "files that change places": (({"train": [1], "test": [2]}, {}), ({"train": [2], "test": [1]}, {}), True),
    "a window that rolls on": (([1, 2, 3], by_time(1, 3, 4)), ([2, 3, 4], by_time(2, 4, 5)), False),
    "a backfill": (([1, 2, 3], by_time(None, 3, 4)), ([1, 2, 3], by_time(None, 2, 3)), True),
    "from a hash to times": (([1, 2], HALVES), ([1, 2, 3], by_time(None, 2, 4)), True),
    "from a hash to later times": (([1, 2], HALVES), ([1, 2, 3], by_time(None, 3, 4)), False),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("released", [False, True], ids=["recorded", "released"])
def test_rows_count_as_seen_exactly_where_the_model_or_its_ancestor_had_them(models, case, released):
    (first, first_rules), (second, second_rules), seen = CASES[case]
    ancestor = models.train(models.dataset(first, **first_rules), released=released)
    parent = models.train(models.dataset([5]), released=released, resume_from=ancestor)
    child, dataset = models.train(models.dataset([5]), warm_start=parent), models.dataset(second, **second_rules)

    assert [models.has_seen(uri, dataset) for uri in (ancestor, parent, child)] == [seen] * 3


def test_copies_and_rewritten_files_are_seen_but_files_without_rows_are_not(models, raw):
    empty = [raw(f"empty-{number}.csv", b"id,user,at\n") for number in (1, 2)]
    uri, hashed = models.train(models.dataset([1, empty[0]])), models.train(models.dataset([3], **HALVES))

    assert not models.has_seen(uri, models.dataset({"test": [2, empty[1]]}))
    assert models.has_seen(uri, models.dataset({"test": [2, raw("copy.csv", day(1))]}))
    assert models.has_seen(uri, models.dataset({"test": [raw("1.csv", pd.concat([day(1), day(2)]))]}))
    assert not models.has_seen(hashed, models.dataset([raw("3.csv", pd.concat([day(3), day(4)]))], **HALVES))
    assert models.has_seen(hashed, models.dataset([raw("3.csv", day(3).assign(more=1))], **HALVES))


@pytest.mark.parametrize(("tested", "seen"), [("id >= 120", False), ("id > 125", False), ("id >= 110", True)])
def test_filters_of_one_table_file_are_told_apart(models, s3, tested, seen):
    table = Delta(s3, pa.Table.from_pandas(day(1)))
    uri = models.train(models.dataset([table.root], read_options={"filter": "id < 120"}))

    assert models.has_seen(uri, models.dataset({"test": [table.root]}, read_options={"filter": tested})) == seen


def test_the_chain_outlives_pruning_and_lists_each_file_once(models):
    uri, sizes = None, []
    for today in (2, 3, 4, 5):
        dataset = models.dataset(list(models.days), **by_time(today - 1, today, today + 1))
        uri = models.train(dataset, **({"warm_start": uri} if uri else {}))
        sizes.append(models.storage.stat(Checkpoint.open(models.storage, uri).record.training_rows_uri).size)
    promote(dataset.store, uri)
    # No job ran, so each still counts as running.
    models.storage.delete([entry.uri for entry in models.storage.list(dataset.store.uri("jobs", ""))])
    doomed = [entry.uri for stage in Survey(dataset.store, time.time() + 60).deletions().stages for entry in stage]
    models.storage.delete(doomed)

    assert dataset.uri in doomed and len(set(models.ids).intersection(doomed)) == 3
    assert sizes[-1] - sizes[0] < 3 * 40
    assert models.has_seen(uri, models.dataset({"test": [1]}))
    assert not models.has_seen(uri, models.dataset({"test": [5]}))


def scored(uri, loss, dataset, **more):
    return {"checkpoint_uri": uri, "metrics": {"loss": loss}, "dataset_uri": dataset.uri, **more}


def test_a_promotion_refuses_seen_rows_of_either_model_unless_they_are_allowed(models):
    yesterday, today = models.dataset([1]), models.dataset({"train": [2], "val": [1]})
    old = models.train(yesterday)
    fresh, warm = scored(models.train(today), 1, today), scored(models.train(today, warm_start=old), 0.5, today)
    baseline = scored(old, 2, today, split="val")

    with pytest.raises(ConfigurationError, match="The split 'train'"):
        models.promote(scored(old, 2, yesterday, split="train"))
    models.promote(baseline, allow_seen_rows=True)

    for who, candidate, given in (
        ("the champion", fresh, baseline),
        ("the champion", fresh, None),
        ("the candidate", warm, baseline),
        ("candidate 2", [fresh, warm], baseline),
    ):
        with pytest.raises(ConfigurationError, match=rf"loss of {who} cannot decide.*1\.csv.*allow_seen_rows=True"):
            models.promote(candidate, baseline=given)
    with pytest.raises(AirflowSkipException, match="threshold"):
        models.promote(fresh, baseline=baseline, threshold=0)
    assert models.promote(warm, baseline=baseline, allow_seen_rows="True")["version"] == 2


def lines(header, rows):
    return "\n".join([header, *rows]).encode()


PRICES = [f"{id},{id}.1" for id in range(60)]
LONG_IDS = [f"{id},{10**18 + id}" for id in range(60)]
SHORT_IDS = [f"{id},{id}" for id in range(60)]
# The file that was trained on, the files of a later day, and the later day's other arguments.
CHANGES = {
    "a declared type": (PRICES, {}, {"read_options": {"column_types": {"v": "float32"}}}),
    "a stray word": (PRICES, {"a.csv": lines("id,v", [*PRICES, "99,oops"])}, {}),
    "long ids as numbers": ([*LONG_IDS, "99,guest"], {"b.csv": lines("id,v", [f"100,{10**18}"])}, {}),
    "short ids as numbers": ([*SHORT_IDS, "99,guest"], {"b.csv": b"id,v\n100,5"}, {}),
    "a longer file, and another with more columns": (
        PRICES,
        {"a.csv": lines("id,v", [*PRICES, "99,0.5"]), "b.csv": b"id,v,w\n100,0.5,1"},
        {},
    ),
}


@pytest.mark.parametrize(
    ("change", "rule"), [*((change, {}) for change in CHANGES), ("short ids as numbers", {"split_hash_by": "v"})]
)
def test_a_change_of_types_counts_as_seen_exactly_if_it_moves_rows(preprocess, raw, tmp_path, change, rule):
    first, later, options = CHANGES[change]
    write_files(tmp_path / "code", {"t.py": "def ids(frame):\n    return frame[['id']]"})
    given = {"source": raw.prefix, "transform": "t:ids", **HALVES, **rule}
    raw("a.csv", lines("id,v", first))
    trained = preprocess.open(preprocess(**given))
    for name, content in later.items():
        raw(name, content)

    today = preprocess.open(preprocess(**given, **options))

    moved = set(trained.to_arrow("train")["id"].to_pylist()) & set(today.to_arrow("test")["id"].to_pylist())
    record = metadata(recipe=trained.record.recipe, dataset_uri=trained.uri)
    assert bool(why_seen(preprocess.storage, record, today.uri, today.record, "test")) == bool(moved)
    assert bool(moved) == (change in ("a declared type", "a stray word", "long ids as numbers"))
