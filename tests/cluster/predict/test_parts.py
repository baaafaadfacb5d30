"""Predictions as a folder of parts. Only the last test has a cluster; in the others the actors run in this process."""

import io
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from airflow_provider_rayxla import RayXLAPredictOperator
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.cluster.predict import actor, job
from airflow_provider_rayxla.cluster.predict.parts import Parts
from airflow_provider_rayxla.cluster.runtime import tasks
from airflow_provider_rayxla.errors import ConfigurationError, DataError, JobFailedError, UserCodeError
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.models.scoring import Scorer
from airflow_provider_rayxla.protocol.task import Record
from airflow_provider_rayxla.pruning.removal import prune
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.released.result_keys import missing_keys
from tests.released.task_instance import TaskInstance, connections
from tests.support.checkpoints import next_entry
from tests.support.planning import files_of, plan_of, recording
from tests.support.predicting import Models
from tests.support.preprocessing import in_process_tasks

ROWS = pd.DataFrame({"id": range(120), "x": [n / 2 for n in range(120)]})


def doubled(given):
    return given["x"] * 2


def stored(storage, folder):
    return {entry.uri.removeprefix(f"{folder}/"): storage.read(entry.uri) for entry in storage.list(f"{folder}/")}


def whole(storage, folder):
    """The rows of a marked folder, in the order of the names. Parts of different schemas raise."""
    files = stored(storage, folder)
    assert files.pop("_SUCCESS") == b""
    return pa.concat_tables(pq.read_table(io.BytesIO(files[name])) for name in sorted(files))


class Predictions:
    """`step(columns)` stands for the model. The workers have a `Storage` of their own, and finish in reverse order."""

    def __init__(self, preprocess, s3, source):
        self.preprocess, self.storage, self.workers_storage = preprocess, preprocess.storage, Storage(s3.client)
        self.checkpoint = Models(preprocess).train(source)
        self.defaults = {"checkpoint": self.checkpoint.uri, "source": source, "keep_columns": "id", "device": "cpu"}
        self.defaults |= {**preprocess.defaults, "num_workers": 3, "global_batch_size": 60, "single_file": False}
        self.after_workers = lambda: None

    def plan(self, record=None, **arguments):
        self.operator = recording(RayXLAPredictOperator)(task_id="t", **{**self.defaults, **arguments})
        self.operator.store_connection.storage = self.storage
        return plan_of(self.operator, Environment.of(self.preprocess.folder, None, {}), record)

    def run(self, plan, step=doubled):
        def on_actors(kind, arguments, count, actors, **options):
            worker = kind(*arguments)
            worker.storage = self.workers_storage
            worker._scorer = Scorer(lambda given, first: step(given), None, 20, pad=False)
            for index in reversed(range(count)):
                yield from worker({"id": [index]}).to_pylist()
            self.after_workers()

        store, spec = self.operator.open_store(), files_of(self.operator, plan).spec()
        with (
            in_process_tasks(type(store)(self.workers_storage, store.root)),
            mock.patch.object(tasks, "on_actors", on_actors),
            mock.patch.object(job, "Workers"),
            mock.patch.object(actor, "Link"),
            mock.patch.object(job.model_inputs.object_store, "check_fits"),
        ):
            return job.run(SimpleNamespace(store=store, spec=spec, update=mock.Mock(), advanced=mock.Mock()))


@pytest.fixture
def predictions(preprocess, s3, raw):
    return Predictions(preprocess, s3, raw("rows.csv", ROWS))


@pytest.mark.parametrize("place", ["store", "directory"])
def test_parts_sort_in_source_order_and_hold_what_the_single_file_does(predictions, place, tmp_path):
    prefix = {"output_prefix": f"{tmp_path}/out/"} if place == "directory" else {}
    parts = predictions.run(predictions.plan(num_workers=12, **prefix))
    single = predictions.run(predictions.plan(num_workers=12, single_file="True", **prefix))
    table, files = (
        whole(predictions.storage, parts.predictions_uri),
        stored(predictions.storage, single.predictions_uri),
    )

    assert parts.rows == 120 and not parts.predictions_uri.endswith("/")
    assert list(stored(predictions.storage, parts.predictions_uri))[1:] == [f"part-{n:05}.parquet" for n in range(12)]
    assert table.to_pydict() == {"id": list(range(120)), "prediction": [float(n) for n in range(120)]}
    assert table == pq.read_table(io.BytesIO(files.pop("predictions.parquet"))) and not files
    assert place == "store" or pq.read_table(parts.predictions_uri) == table


@pytest.mark.parametrize(("name", "file"), [("day", "day/predictions.parquet"), ("day.parquet", "day.parquet")])
def test_a_rerun_replaces_the_file_at_output_uri(predictions, store, name, file):
    fixed = {"output_uri": f"{store}/out/{name}", "single_file": True}
    predictions.run(predictions.plan(**fixed))

    with pytest.raises(UserCodeError):
        predictions.run(predictions.plan(**fixed), lambda given: 1 / 0)
    (kept,) = stored(predictions.storage, f"{store}/out").values()
    result = predictions.run(predictions.plan(**fixed), lambda given: given["x"] * 4)

    files = stored(predictions.storage, f"{store}/out")
    assert (list(files), result.predictions_uri) == ([file], fixed["output_uri"])
    assert [pq.read_table(io.BytesIO(one))["prediction"][1].as_py() for one in (kept, files[file])] == [1, 2]


@pytest.mark.parametrize(
    ("more", "words"), [({}, "needs single_file=True"), ({"output_prefix": "s3://b/p"}, "are both given")]
)
def test_output_uri_is_refused_where_it_could_not_replace_at_once(predictions, more, words):
    with pytest.raises(ConfigurationError, match=words):
        predictions.plan(output_uri="s3://b/out", **more)


@pytest.mark.parametrize("single_file", [True, False])
def test_predictions_record_the_version_that_made_them_even_if_the_alias_moves_before_a_retry(
    predictions, store, single_file
):
    alias, uri, record = (
        Alias(Store(predictions.storage, store), "m", "production"),
        predictions.checkpoint.uri,
        Record(0),
    )
    alias.append(lambda history: next_entry(history, uri))
    predictions.plan(record, checkpoint="m@production")
    alias.append(lambda history: replace(history[0], version=2))

    result = predictions.run(predictions.plan(record, checkpoint="m@production", single_file=single_file))

    assert result.model_version == "m@production:1"
    for name, data in stored(predictions.storage, result.predictions_uri).items():
        if name != "_SUCCESS":
            origin = pq.read_schema(io.BytesIO(data)).metadata
            assert origin == {b"rayxla.checkpoint_uri": uri.encode(), b"rayxla.model_version": b"m@production:1"}
    assert predictions.plan(checkpoint="m@production", as_of="2999-01-01").spec.model_version == "m@production:2"


def test_names_sort_beyond_five_digits(tmp_path):
    uris = Parts(SimpleNamespace(store=SimpleNamespace(storage=Storage())), str(tmp_path)).begin(100_001)

    assert uris == sorted(set(uris))


def test_parts_get_one_schema_and_the_driver_touches_only_the_marker_last(predictions):
    def uneven(given):
        early = given["x"][0] < 20
        outputs = {
            "score": [1 if early else 1.5] * 20,
            "note": [None if early else "late"] * 20,
            "tokens": [[7] if early else [7, 8]] * 20,
        }
        return outputs if early else dict(reversed(outputs.items()))

    plan = predictions.plan()
    with mock.patch.object(predictions.storage, "backend", wraps=predictions.storage.backend) as by_driver:
        folder = predictions.run(plan, uneven).predictions_uri
    touched = [uri for (uri,), _ in by_driver.call_args_list]

    assert whole(predictions.storage, folder).to_pylist() == [
        *({"id": n, "score": 1, "note": None, "tokens": [7]} for n in range(40)),
        *({"id": n, "score": 1.5, "note": "late", "tokens": [7, 8]} for n in range(40, 120)),
    ]
    assert [uri for uri in touched if uri.startswith(folder)][-1] == f"{folder}/_SUCCESS"
    assert [uri for uri in touched if uri.startswith(folder) and uri.endswith(".parquet")] == []


def test_a_retry_keeps_the_folder_and_none_of_the_failed_trys_parts(predictions):
    def failing(given):
        assert given["x"][0] >= 20
        return -given["x"]

    first = predictions.plan()
    with pytest.raises(UserCodeError):
        # Cut otherwise than the retry's rows, as after the cache was rebuilt.
        predictions.run(
            replace(first, spec=replace(first.spec, shape=replace(first.spec.shape, num_workers=6))), failing
        )
    assert list(stored(predictions.storage, first.spec.output)) == [f"part-{n:05}.parquet" for n in range(2, 6)]

    result = predictions.run(predictions.plan(Record(0, memo=first.memo)))

    assert result.predictions_uri == first.spec.output
    assert whole(predictions.storage, result.predictions_uri)["prediction"].to_pylist() == list(range(120))


def test_a_marked_folder_is_never_written_again_nor_pruned(predictions):
    plan = predictions.plan()
    result = predictions.run(plan)
    before = stored(predictions.storage, result.predictions_uri)

    assert predictions.run(predictions.plan(Record(0, memo=plan.memo)), lambda given: -given["x"]) == result
    assert predictions.plan(Record(0, memo=plan.memo, returned=True)).spec.output != result.predictions_uri
    assert predictions.plan(Record(0, memo=plan.memo), single_file=True).spec.output != result.predictions_uri
    assert prune(predictions.operator.open_store(), older_than=-3600)
    assert stored(predictions.storage, result.predictions_uri) == before


@pytest.mark.parametrize(("name", "content"), [("00001", None), ("00001", b"late"), ("00003", b"late")])
def test_a_part_that_is_gone_changed_or_extra_keeps_the_marker_away(predictions, name, content):
    plan, storage = predictions.plan(), predictions.storage
    uri = f"{plan.spec.output}/part-{name}.parquet"
    predictions.after_workers = lambda: storage.write(uri, content) if content else storage.delete([uri])

    with pytest.raises(JobFailedError, match=f"no _SUCCESS: .*part-{name}"):
        predictions.run(plan)
    assert "_SUCCESS" not in stored(storage, plan.spec.output)


def test_parts_that_share_no_schema_get_no_marker(predictions):
    plan = predictions.plan()

    with pytest.raises(DataError, match=r"'prediction' is string .* but double"):
        predictions.run(plan, lambda given: ["text"] * 20 if given["x"][0] < 20 else given["x"])
    assert "_SUCCESS" not in stored(predictions.storage, plan.spec.output)


def test_a_source_without_rows_fails_and_writes_nothing(predictions, raw):
    plan = predictions.plan(source=raw("none.csv", ROWS[:0]))

    with pytest.raises(DataError, match="has no rows"):
        predictions.run(plan)
    assert stored(predictions.storage, plan.spec.output) == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"single_file": "parts"}, "single_file is 'parts', but must be true or false"),
        ({"num_workers": 4, "topology": "4x4"}, "4x4 has 4 hosts .* num_workers=1 on a slice of one host"),
        ({"num_workers": 1, "topology": "4x4"}, "4x4 has 4 hosts .* num_workers=1 on a slice of one host"),
        ({"num_workers": 2, "topology": "2x4"}, "num_workers is 2, .* num_workers=1 on a slice of one host"),
    ],
)
def test_what_cannot_work_is_refused_before_the_job(predictions, arguments, message):
    given = dict(arguments)
    if topology := given.pop("topology", None):
        given |= {"device": "tpu", "scaling_kwargs": {"accelerator_type": "v6e", "topology": topology}}

    with pytest.raises(ConfigurationError, match=message):
        predictions.plan(**given)


def test_one_tpu_host_is_asked_for_by_the_name_that_nodes_advertise(predictions):
    plan = predictions.plan(device="tpu", num_workers=1, scaling_kwargs={"accelerator_type": "v5e", "topology": "2x4"})

    options = {"num_cpus": 1, "resources": {"TPU": 8}, "accelerator_type": "TPU-V5LITEPOD"}
    assert job.actor_options(plan.spec.shape) == options


DYING = """
import os
def score(x):
    if x[0] == 50 and not os.path.exists({died!r}):
        open({died!r}, "w").close()
        os._exit(1)
    return dict(twice=x * 2, note=[None if value < 30 else "late" for value in x])
"""


@pytest.mark.long
@pytest.mark.parametrize("lost", [False, True], ids=["no fault", "a lost actor"])
def test_on_a_cluster_no_row_is_missing_or_repeated(lost, preprocess, s3, ray_cluster, raw, tmp_path):
    source, died, file = raw("rows.csv", ROWS), tmp_path / "died", tmp_path / "whole.ckpt"
    if not lost:
        died.touch()
    bare = Models(preprocess).train(source, predict='score(batch["x"])', more=DYING.format(died=str(died)))
    torch.save({"state_dict": {}, "optimizer_states": [], "global_step": 0, "pytorch-lightning_version": "2.6.0"}, file)
    store = preprocess.open(preprocess(source=source)).store
    checkpoint = Checkpoint.publish(store, file, store.uri("runs", "r", "checkpoints", "model.ckpt"), bare.record)
    given = {"checkpoint": checkpoint.uri, "source": source, "keep_columns": "id", "store": store.root}
    given |= {"device": "cpu", "num_workers": 2, "global_batch_size": 40, "deferrable": False}

    with connections(s3, ray_cluster):
        result = TaskInstance(tmp_path, "parts").execute(RayXLAPredictOperator(task_id="t", single_file=False, **given))

    assert died.exists() and result["rows"] == 120 and not missing_keys("RayXLAPredictOperator", result)
    assert whole(store.storage, result["predictions_uri"]).to_pylist() == [
        {"id": n, "twice": n, "note": None if n < 60 else "late"} for n in range(120)
    ]
