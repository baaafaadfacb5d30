"""Sharded checkpoints, and models that are never whole on a worker."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.pruning import removal
from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support.checkpoints import promote
from tests.support.ranks import USER_CODE, RankError
from tests.support.training import assert_identical, content, weights

SHARDED = {"checkpoint_format": "sharded"}
SHORT = {"max_epochs": 1, "limit_train_batches": 3, "gradient_clip_val": 0.5}
SPLIT = ["cpu-fsdp-2-workers", "fsdp-4-devices"]


def lower_the_budget(size):
    from airflow_provider_rayxla.strategies import large_models

    large_models._BUDGET_BYTES = size


@pytest.fixture
def small_hosts(groups):
    """`small_hosts(shape)` makes 12 MB of weights more than its workers build at once."""
    changed = []

    def on(shape):
        changed.append(groups(shape)[1])
        changed[-1].run(lower_the_budget, 1 << 20)

    yield on
    for ranks in changed:
        ranks.run(lower_the_budget, 64 << 20)


def interrupt(train, step, folder):
    (folder / "trap").write_text(f"{step} raise")
    with pytest.raises(RankError, match="InterruptedError"):
        train("resumable:Sensitive", run="disturbed", model_kwargs={"trap": str(folder / "trap")})


def shards_of(uri):
    return sorted(Path(uri).with_suffix(".shards").iterdir())


def state(result):
    saved = content(result)
    return saved["state_dict"], saved["optimizer_states"][0]["state"]


@pytest.mark.parametrize("shape", SPLIT)
def test_a_hook_at_the_end_that_changes_no_weight_leaves_the_last_checkpoint_its_metrics(trainings, shape):
    hook = {"class_path": "lightning.pytorch.callbacks.LambdaCallback", "init_args": {"on_fit_end": "recipes.look_on"}}

    result = trainings(shape)("resumable:Sensitive", trainer_kwargs={**SHORT, "callbacks": [hook]})

    assert "val_loss" in result["metrics"] and "The weights changed" not in result["said"]


@pytest.mark.parametrize("shape", SPLIT)
def test_it_resumes_bit_for_bit_and_downloads_as_the_file_that_it_stands_for(trainings, tmp_path, shape):
    train = trainings(shape, **SHARDED, checkpoint_steps=5)
    as_file = train("resumable:Sensitive", checkpoint_format="file")
    for step in (7, 13):
        interrupt(train, step, tmp_path)

    resumed = train("resumable:Sensitive", run="disturbed")

    assert resumed["resumed_from_step"] == 12
    assert_identical(state(resumed), state(as_file))
    assert content(resumed).keys() == content(as_file).keys()
    kept = {Path(one.uri).with_suffix(".shards") for one in train.run("disturbed").checkpoints()}
    assert {path.parent for path in Path(resumed["run_uri"]).rglob("*.bin")} == kept


@pytest.mark.parametrize(
    ("first", "then"),
    [("cpu-fsdp-2-workers", "fsdp-4-devices"), ("fsdp-4-devices", "cpu-fsdp-2-workers"), (SPLIT[0], "cpu-1-worker")],
)
def test_other_workers_and_devices_go_on_to_the_same_weights(trainings, trained, first, then):
    options = {**SHARDED, "shuffle": False, "trainer_kwargs": SHORT}
    longer = {**options, "trainer_kwargs": {**SHORT, "max_epochs": 2}}
    begun = trained(first, "large:Stack", **options)

    ended = trainings(then, **longer)("large:Stack", resume_from=begun["last_checkpoint_uri"])

    assert ended["resumed_from_step"] == 3
    expected = trained("cpu-1-worker", "large:Stack", **longer)
    torch.testing.assert_close(state(ended), state(expected), atol=1e-6, rtol=0)


_fetched = []
_watch = mock.patch.object(Storage, "download", lambda _, uri, path: _fetched.append(uri) or shutil.copy(uri, path))


def watch():
    _fetched.clear()
    _watch.start()


def fetched_shards():
    _watch.stop()
    return sorted({Path(uri).name for uri in _fetched if uri.endswith(".bin")})


@pytest.mark.parametrize(("argument", "kinds"), [("resume_from", ["model", "optimizer"]), ("warm_start", ["model"])])
def test_each_worker_writes_its_half_and_fetches_no_other(trainings, trained, argument, kinds):
    train = trainings("cpu-fsdp-2-workers", **SHARDED, trainer_kwargs=SHORT)
    uri = trained("cpu-fsdp-2-workers", "large:Stack", **SHARDED, trainer_kwargs=SHORT)["checkpoint_uri"]
    train.ranks.run(watch)

    train("large:Stack", **{argument: uri}, trainer_kwargs={**SHORT, "max_epochs": 2})

    assert train.ranks.run(fetched_shards) == [[f"{rank:05d}-{kind}.bin" for kind in kinds] for rank in (0, 1)]
    assert [path.stat().st_size for path in shards_of(uri)] == pytest.approx([3 * 1030**2 * 2] * 4, rel=0.01)
    assert Path(uri).stat().st_size < 200_000


def test_replicas_share_the_writing_too(trainings):
    train = trainings("cpu-2-workers", trainer_kwargs=SHORT)

    result = train("large:Stack", **SHARDED)

    assert {path.name[:5] for path in shards_of(result["checkpoint_uri"])} == {"00000", "00001"}
    assert_identical(state(result), state(train("large:Stack")))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"!" + path.read_bytes()[1:])])
def test_a_damaged_shard_of_any_rank_falls_back_to_the_checkpoint_before(trainings, trained, tmp_path, damage):
    train = trainings("cpu-fsdp-2-workers", **SHARDED, checkpoint_steps=5)
    interrupt(train, 22, tmp_path)
    shard = shards_of(next(train.run("disturbed").checkpoints()).uri)[-1]
    damage(shard)

    resumed = train("resumable:Sensitive", run="disturbed")

    assert f"WARNING: The checkpoint {shard} is " in resumed["said"]
    assert resumed["resumed_from_step"] == 15
    assert_identical(weights(resumed), weights(trained("cpu-fsdp-2-workers", "resumable:Sensitive", **SHARDED)))


def test_a_piece_that_is_not_finite_on_one_rank_publishes_nothing(trainings):
    train = trainings("cpu-fsdp-2-workers", **SHARDED, trainer_kwargs={"max_steps": 1, "limit_val_batches": 0})

    with pytest.raises(RankError, match=r"DivergedError: .*backbone\.0\.weight is not finite"):
        train("large:LosesAShard", run="diverged")

    assert list(train.run("diverged").checkpoints()) == []


def test_a_pinned_one_outlives_a_pruning_and_loads(trainings):
    train = trainings("cpu-fsdp-2-workers", **SHARDED, trainer_kwargs=SHORT, checkpoint_steps=1)
    result = train("large:Stack", code_uri=train.archive(USER_CODE), model_kwargs={"where": "meta"})
    expected, shards = weights(result), shards_of(result["checkpoint_uri"])
    promote(train.store, result["checkpoint_uri"])

    removal.prune(train.store, -60)

    assert sorted(Path(result["run_uri"]).rglob("*.bin")) == shards
    model = open_checkpoint(result).load_model()
    assert_identical(model.state_dict(), expected)
    assert model.back.weight is model.first.weight


@pytest.mark.parametrize("where", ["configure_model", "meta"])
@pytest.mark.parametrize("shape", SPLIT)
def test_a_model_that_is_built_piece_by_piece_trains_and_resumes_as_one_built_whole(
    trainings, trained, small_hosts, shape, where
):
    options = {"shuffle": False, "trainer_kwargs": {**SHORT, "max_epochs": 2}}
    expected = trained("cpu-1-worker", "large:Stack", **options)
    small_hosts(shape)
    train = trainings(shape, **options, model_kwargs={"where": where})
    format_ = SHARDED if where == "meta" else {}

    begun = train("large:SplitBeforeItIsWhole", trainer_kwargs=SHORT, **format_)
    ended = train("large:SplitBeforeItIsWhole", resume_from=begun["checkpoint_uri"], **format_)

    torch.testing.assert_close(state(ended), state(expected), atol=1e-6, rtol=0)
    assert ended["metrics"]["val_loss"] == pytest.approx(expected["metrics"]["val_loss"], rel=1e-4)


@pytest.mark.parametrize("shape", [*SPLIT, "cpu-2-workers"])
def test_what_nothing_initializes_must_come_from_a_warm_start(trainings, trained, small_hosts, shape):
    options = {"shuffle": False, "trainer_kwargs": SHORT}
    start = trained("cpu-fsdp-2-workers", "large:Stack", **options, **SHARDED)["checkpoint_uri"]
    small_hosts(shape)
    train = trainings(shape, **options, model_kwargs={"where": "meta", "own_values": False})

    with pytest.raises(RankError, match="ConfigurationError: scale, shift were built on the meta device"):
        train("large:Stack")
    warm = train("large:Stack", warm_start=start)

    expected = trained("cpu-1-worker", "large:Stack", **options, warm_start=start)
    torch.testing.assert_close(weights(warm), weights(expected), atol=1e-6, rtol=0)


@pytest.mark.parametrize("shape", [*SPLIT, "ddp-2-workers"])
def test_a_tensor_that_only_grew_keeps_its_old_rows_and_gets_fresh_ones(trainings, shape):
    train = trainings(shape, trainer_kwargs={"max_steps": 2})
    start = train("models:Regression", **SHARDED)
    wider = {"model_kwargs": {"hidden": 12, "lr": 0}}

    grown = train("models:Regression", **wider, warm_start=start["last_checkpoint_uri"], grows=True)

    old, fresh = weights(start), weights(train("models:Regression", **wider))
    rows = {name: torch.cat([old[name], fresh[name][8:]]) for name in ("layers.0.weight", "layers.0.bias")}
    assert_identical(weights(grown), {**fresh, **rows, "layers.2.bias": old["layers.2.bias"]})
    assert "after them: layers.0.bias (8,) -> (12,)" in grown["said"]
    assert "left as initialized: layers.2.weight (1, 8) -> (1, 12)" in grown["said"]


def test_manual_optimization_trains_as_on_one_worker(trainings):
    options = {"shuffle": False, "trainer_kwargs": {**SHORT, "gradient_clip_val": None}}

    split, one = (trainings(shape, **options)("large:ByHand") for shape in ("cpu-fsdp-2-workers", "cpu-1-worker"))

    torch.testing.assert_close(weights(split), weights(one), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("model", "error"), [("OwnLayerOnEachRank", "must use the same layers"), ("ListsEarly", "before FSDP replaced")]
)
def test_what_fsdp_would_train_wrongly_is_refused(trainings, model, error):
    with pytest.raises(RankError, match=error):
        trainings("cpu-fsdp-2-workers")(f"large:{model}")
