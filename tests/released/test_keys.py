"""The keys under which the release stored and remembered things. A key that changes costs users a cache, a run or
a running job, and raises no error."""

import json
import shutil

import pyarrow as pa
import pytest

from airflow_provider_rayxla.devices import get_device
from tests.released import cases
from tests.released.surface import lost
from tests.released.task_instance import TaskInstance
from tests.support import data
from tests.support.preprocessing import Preprocessor

JOBS, DATASETS = dict(cases.recorded("jobs")), cases.recorded("datasets")
# The release left its variable AWS_X out of the cache's key, so that job is rightly replaced.
del JOBS["preprocess a runtime_env"]


@pytest.fixture(autouse=True)
def slices_may_predict(monkeypatch):
    """The release took a prediction on a TPU slice of two hosts, which cannot run. Its keys are still of use here."""
    monkeypatch.setattr(type(get_device("tpu")), "validate_independent", lambda self, shape: None)


def keys_in(state):
    """What a task instance remembers of its arguments, without the names that are drawn anew each time."""
    record = state["rayxla_job"]
    memo = {key: value for key, value in record["memo"].items() if key not in ("run_uri", "output")}
    return {"fingerprint": record["fingerprint"], "pins": record["pins"], **memo}


@pytest.mark.parametrize("name", JOBS)
def test_the_same_arguments_have_the_released_fingerprint_definition_and_reuse_key(name, folder, ray):
    instance = TaskInstance(folder, name)

    instance.defer(cases.operator(*cases.JOBS[name]))

    assert lost(keys_in(JOBS[name]["state"]), keys_in(instance.state)) == []
    assert lost(JOBS[name]["request"]["metadata"], ray.requests[0]["metadata"]) == []
    assert set(JOBS[name]["xcom"]) <= set(instance.xcom)


@pytest.mark.parametrize("name", JOBS)
def test_a_retry_attaches_to_the_job_that_the_release_submitted(name, folder, ray):
    job_id = JOBS[name]["request"]["submission_id"]
    ray.statuses[job_id] = "RUNNING"
    retry = TaskInstance(folder, name, JOBS[name]["state"], try_number=2)

    retry.defer(cases.operator(*cases.JOBS[name]))

    assert (ray.statuses, retry.xcom["job_id"]) == ({job_id: "RUNNING"}, job_id)


@pytest.mark.parametrize("name", [name for name in JOBS if name.startswith(("train", "predict"))])
def test_a_retry_after_the_released_job_failed_goes_on_in_its_run_or_output_folder(name, s3, folder, ray):
    ray.statuses[JOBS[name]["request"]["submission_id"]] = "FAILED"
    memo = JOBS[name]["state"]["rayxla_job"]["memo"]
    place = (memo.get("run_uri") or memo["output"]).rpartition("/")[2]

    TaskInstance(folder, name, JOBS[name]["state"], try_number=2).defer(cases.operator(*cases.JOBS[name]))

    (request,) = ray.requests
    assert place in cases.read(s3, f"{cases.STORE}/jobs/{request['submission_id']}/spec.json").decode()


def test_an_unchanged_training_finds_the_run_that_the_release_finished(folder, ray):
    operator = cases.operator(cases.TRAIN, {**cases.TRAINING, "skip_if_unchanged": True})

    assert lost({**cases.TRAINED, "job_id": None}, TaskInstance(folder, "unchanged").execute(operator)) == []


@pytest.mark.parametrize(("name", "released"), cases.recorded("names").items())
def test_a_job_is_named_for_its_task_instance_as_it_was(name, released, folder, ray):
    instance = TaskInstance(folder, "manual__2030-01-01T00:00:00+00:00", **cases.NAMES[name])

    instance.defer(cases.operator(*cases.JOBS["command"]))

    assert instance.xcom["job_id"].rpartition("-")[0] == released


@pytest.mark.parametrize("name", cases.MOVES)
def test_a_retry_does_not_move_an_alias_that_the_release_had_moved_for_it(name, s3, folder, ray):
    released = cases.recorded("moves")[name]
    data.put(s3, f"{cases.STORE}/{released['file']}", json.dumps(released["entry"]).encode())
    before = cases.stored(s3, f"{cases.STORE}/models")

    result = TaskInstance(folder, name, released["state"], try_number=2).execute(cases.operator(*cases.MOVES[name]))

    # The entry is taken out again, because other cases resolve this alias.
    after = cases.stored(s3, f"{cases.STORE}/models")
    s3.client().delete_object(Bucket="mlops", Key=f"released/{released['file']}")
    assert (lost(released["result"], result), after) == ([], before)


def _comparable(file):
    """Parts and manifests are named by their content, which has their format. A shard names its writer's version."""
    if "/shards/" in file:
        return pa.__version__ == DATASETS["pyarrow"]
    return not file.startswith("datasets/") and "/parts/" not in file


@pytest.mark.parametrize("name", DATASETS["files"])
def test_a_dataset_is_cached_under_the_released_names(name, s3, store, folder):
    """`cache/` has the recipe's key, `index/datasets/` the request's and `index/states/` the fit's."""
    released = DATASETS["files"][name]

    Preprocessor(s3, store, folder)(**cases.DATASETS[name])

    files = cases.stored(s3, store)
    assert {file.split("/")[1] for file in files if file.startswith("cache/")} == {
        file.split("/")[1] for file in released if file.startswith("cache/")
    }
    assert lost(list(filter(_comparable, released)), files) == []


def test_the_released_files_make_the_released_shards(s3, store, folder, tmp_path):
    cases.copy_sample(s3.client(), store, without="datasets")
    shutil.copytree(folder / "model", tmp_path / "code")
    preprocess = Preprocessor(s3, store, tmp_path)

    result = preprocess(**{**cases.SAMPLE_PREPROCESSING, "source": "s3://raw/v1/points.csv"})

    (manifest,) = (cases.SAMPLE / "store" / "datasets").iterdir()
    files = [file for split in ("train", "val") for file in preprocess.open(result).files(split)]
    assert (result["files_processed"], result["rows_by_split"]) == (1, cases.DATASET["rows_by_split"])
    assert [file.removeprefix(store) in manifest.read_text() for file in files] == [True, True]
