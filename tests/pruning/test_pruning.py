"""On a directory store, whose files a test can make old."""

import os
import re
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from airflow_provider_rayxla.checkpoints import pins, runs
from airflow_provider_rayxla.errors import ConfigurationError, StoreError
from airflow_provider_rayxla.protocol.contract import Contract
from airflow_provider_rayxla.protocol.dataset import Function, Preparation, Recipe
from airflow_provider_rayxla.protocol.job import JobSpec
from airflow_provider_rayxla.protocol.progress import Progress
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.pruning import removal
from airflow_provider_rayxla.store import usage
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets import parts
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import next_entry, promote, publish
from tests.support.data import points, write_files

DAY = 86400


@pytest.fixture
def local(preprocess, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_SMALLEST_BUILD", 1)
    preprocess.defaults["store"] = str(tmp_path / "store")
    return Store(preprocess.storage, str(tmp_path / "store"))


def age(store, days=10):
    for path in Path(store.root).rglob("*"):
        os.utime(path, (time.time() - days * DAY,) * 2)


def files(store):
    return {entry.uri for entry in store.storage.list(f"{store.root}/")}


def checkpoint(store, run, step, **metadata):
    uri = runs.Run(store, store.uri("runs", run)).checkpoint_uri(1, step, step)
    return publish(store, uri, **metadata)


def test_a_hit_keeps_its_dataset_and_the_shards_that_it_shares_stay_reusable(local, preprocess, raw):
    days = [raw(f"{number}.csv", points(5, number)) for number in range(4)]
    old = preprocess(source=days[:2])
    old_shards = preprocess.open(old).files()
    kept = preprocess(source=days[1:3])
    age(local)
    preprocess(source=days[1:3])
    before, listed = files(local), removal.prune(local, DAY, list_only=True)
    assert files(local) == before

    deleted = removal.prune(local, DAY)

    assert {entry.uri for entry in deleted} == {entry.uri for entry in listed} == before - files(local)
    assert {old["dataset_uri"], old_shards[0]} <= before - files(local)
    assert len(preprocess.frame(kept)) == 10
    assert preprocess(source=days[1:])["files_reused"] == 2


def test_a_kept_proof_of_the_transform_keeps_no_rows(local, preprocess, raw, tmp_path):
    write_files(tmp_path / "code", {"pruned.py": "def double(frame):\n    return frame[['a']] * 2\n"})
    data = preprocess.open(preprocess(source=raw("rows.csv", points(5)), transform="pruned:double"))
    proof = data.record.proof_uri
    promote(local, checkpoint(local, "run", 1, contract=Contract(proof_uri=proof)))
    age(local)

    removal.prune(local, DAY)

    assert proof in files(local) and files(local).isdisjoint(data.files())


def test_a_promoted_scripts_dataset_and_artifacts_stay_since_loading_reads_them(local, preprocess, raw):
    dataset = preprocess.open(preprocess(source=raw("a.csv", points(5))))
    promote(local, checkpoint(local, "one", 1, script=["train.py", "{dataset}"], dataset_uri=dataset.uri))
    local.storage.write(log := local.uri("runs", "one", "artifacts", "logs", "a b.txt"), b"")
    checkpoint(local, "rejected", 1)
    local.storage.write(other := local.uri("runs", "rejected", "artifacts", "scaler.json"), b"")
    age(local)

    removal.prune(local, DAY)

    assert {dataset.uri, *dataset.files(), log} <= files(local) and other not in files(local)


def test_what_an_alias_and_its_history_need_stays_and_the_rest_of_their_runs_goes(local):
    needs = [
        local.put_bytes("code", b"a", ".zip"),
        local.put_bytes("states", b"b", ".state"),
        local.put(local.upload_uri("0" * 32, "file"), Path(__file__)),
    ]
    transform = local.put_bytes("code", b"c", ".zip")
    metadata = {
        "code_uri": needs[0],
        "state_uri": needs[1],
        "object_args": {"x": {"uri": "s3://daily/export", "copy_uri": needs[2]}},
        "recipe": Recipe(preparation=Preparation(Function("t:t", code_uri=transform))),
    }
    promoted = [checkpoint(local, "one", 1, **metadata), checkpoint(local, "two", 1)]
    checkpoint(local, "one", 2, code_uri=local.put_bytes("code", b"unused", ".zip"))
    for uri in promoted:
        promote(local, uri)
    age(local)

    removal.prune(local, DAY)

    left = {uri for uri in files(local) if not any(f"/{folder}/" in uri for folder in ("models", "used", "pins"))}
    assert left == {*needs, transform, *promoted, *(f"{uri}.json" for uri in promoted)}
    runs.Run(local, local.uri("runs", "one")).remove([runs.Saved(promoted[0], 1, 0, None, True)])
    assert local.storage.stat(promoted[0])


def test_what_a_running_job_uses_stays_until_it_has_ended(local, preprocess, raw):
    result = preprocess(source=raw("a.csv", points(5)))
    used = {result["dataset_uri"], *preprocess.open(result).files(), checkpoint(local, "r", 1)}
    job = JobFiles(local, "running")
    job.write_spec(
        JobSpec(
            "train",
            "running",
            {"dataset_uri": result["dataset_uri"], "run_uri": local.uri("runs", "r")},
            TaskRef("d", "r", "t"),
        )
    )
    age(local)
    job.write_progress(Progress())
    os.utime(local.uri("jobs", "running", "progress.json"), (time.time() - 60,) * 2)

    removal.prune(local, 1)
    assert used <= files(local)

    job.write_result(asdict(job.spec()))
    age(local)
    removal.prune(local, 1)
    assert not used & files(local)


def test_what_this_package_did_not_write_stays(local):
    foreign = [
        "notes.txt",
        "runs/mine/model.ckpt",
        "cache/readme.md",
        "code/main.zip",
        "predictions/p/predictions.parquet",
        "used/x",
    ]
    write_files(Path(local.root), {**dict.fromkeys(foreign, "mine"), "code/.0123.rayxla-partial": "half"})
    age(local)

    deleted = removal.prune(local, DAY)

    assert files(local) == {local.uri(name) for name in foreign}
    assert [entry.uri for entry in deleted] == [local.uri("code/.0123.rayxla-partial")]


def test_rows_that_a_refresh_replaced_do_not_come_back(local, preprocess, raw):
    source = raw("a.csv", points(5))
    old = preprocess(source=source)
    preprocess(source=source, refresh=True)
    age(local)
    local.mark_used(old["dataset_uri"])
    for pointer in Path(local.root).glob("index/datasets/*"):
        pointer.unlink()
    refreshed = [
        part for part in Path(local.root).glob("cache/*/parts/*") if '"refreshed_at":0,' not in part.read_text()
    ]
    # As if the refresh had given other rows, which no dataset that stays has.
    refreshed[0].write_text(re.sub(r"shards/\w+", f"shards/{'0' * 32}", refreshed[0].read_text()))
    os.utime(refreshed[0], (0, 0))

    removal.prune(local, DAY)

    assert preprocess(source=source)["files_processed"] == 1


@pytest.mark.parametrize("trained_in", ["the data's store", "the alias's store", "a third"])
def test_a_model_that_another_store_promoted_keeps_its_state_and_code(local, tmp_path, trained_in):
    other, third = (Store(local.storage, str(tmp_path / name)) for name in ("other", "third"))
    home = {"the data's store": local, "the alias's store": other, "a third": third}[trained_in]
    state, code = local.put_bytes("states", b"b", ".state"), local.put_bytes("code", b"c", ".zip")
    recipe = Recipe(preparation=Preparation(Function("t:t", code_uri=code)))
    promote(other, uri := checkpoint(home, "one", 1, state_uri=state, recipe=recipe))

    for store in (local, other, third):
        age(store)
        removal.prune(store, DAY)

    assert all(map(local.storage.stat, (state, code, uri, f"{uri}.json")))


def test_a_model_whose_state_another_store_has_pruned_is_not_promoted(local, tmp_path):
    uri = checkpoint(local, "one", 1, state_uri=str(tmp_path / "other" / "states" / f"{'0' * 32}.state"))

    with pytest.raises(ConfigurationError, match=r"\.state has been pruned"):
        promote(local, uri)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_pin_of_a_candidate_that_lost_a_race_goes_but_one_of_format_1_stays(local, tmp_path, elsewhere):
    aliases = Store(local.storage, str(tmp_path / "other")) if elsewhere else local
    loser, winner, old = (checkpoint(local, name, 1) for name in ("loser", "winner", "old"))
    pins.pin(Alias(aliases, "m", "production"), next_entry([], loser))
    promote(aliases, winner)
    local.write(pins.run_pin_uri(old), "pin", {})
    age(local)

    removal.prune(local, DAY)

    assert {path.parts[-3] for path in Path(local.root).glob("runs/*/*/*")} == {"winner", "old"}
    assert len(list(Path(local.root).glob("pins/*"))) == elsewhere


def test_a_pruning_that_lost_its_notice_deletes_nothing_and_a_dead_ones_holds_no_task_up(local, monkeypatch):
    uri = checkpoint(local, "one", 1)
    write_files(Path(local.root), {"pruning/dead.notice": '["runs/two"]'})
    age(local)
    local.mark_used(local.uri("runs", "two"))
    monkeypatch.setattr(usage, "_LAPSE_SECONDS", -1)

    with pytest.raises(StoreError, match="could not renew"):
        removal.prune(local, DAY)

    assert {uri, f"{uri}.json"} <= files(local) and not list(Path(local.root).glob("pruning/*"))


def test_an_abandoned_multipart_upload_is_aborted(s3, store, monkeypatch):
    monkeypatch.setattr(removal, "ALIVE_SECONDS", -5)
    root, client = Store(Storage(s3.client), store), s3.client()
    for key in (f"code/{'0' * 32}.zip", "theirs.bin"):
        where = {"Bucket": "mlops", "Key": f"{store.rpartition('/')[2]}/{key}"}
        client.upload_part(
            **where, UploadId=client.create_multipart_upload(**where)["UploadId"], PartNumber=1, Body=b"abc"
        )

    assert [entry.size for entry in removal.prune(root, -5)] == [3]
    assert [entry.uri for entry in root.storage.backend(store).unfinished(store)] == [f"{store}/theirs.bin"]
