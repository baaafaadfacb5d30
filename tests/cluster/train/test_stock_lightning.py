"""What trains in stock Lightning, in one eager process, trains here to the same weights."""

from contextlib import nullcontext
from pathlib import Path

import lightning
import pytest
import torch

from tests.support.data import points
from tests.support.ranks import ON_GPU, RankError
from tests.support.training import assert_identical, weights
from tests.user_code.features import encode

LIMITS = {"max_epochs": 4, "limit_train_batches": 4, "num_sanity_val_steps": 1, "log_every_n_steps": 2}


def entry(path, **init_args):
    return {"class_path": path, "init_args": init_args}


def case(model="Base", callback=None, *, stock=None, given=None, **trainer_kwargs):
    """`stock` names another way to build the same model, for the reference."""
    callbacks = {"callbacks": [callback]} if callback else {}
    return {"model": model, "stock": stock, "given": given or {}, "trainer": {**LIMITS, **callbacks, **trainer_kwargs}}


SWA = entry("StochasticWeightAveraging", swa_lrs=0.02, swa_epoch_start=2, annealing_epochs=2)
NEVER_BETTER = entry("EarlyStopping", monitor="val_loss", min_delta=99, patience=1)
PARTS = {
    "parts": {"body": entry("recipes.chain", layers=[
        entry("torch.nn.Linear", in_features=4, out_features=6), entry("torch.nn.LeakyReLU", negative_slope="0.3")
    ])},
    "optimizer": entry("torch.optim.SGD", lr=0.04),
    "scheduler": entry("torch.optim.lr_scheduler.ExponentialLR", gamma=0.5),
    "last": "torch.nn.functional.relu",
    "untyped": entry("torch.nn.Softplus", beta=2.0),
}  # fmt: skip
OWN_PARTS = {"activation": entry("torch.nn.ELU"), "optimizer": PARTS["optimizer"], "typed": entry("torch.nn.Tanh")}

# These change the run as it goes, so they are also interrupted and resumed.
STATEFUL = {
    "SWA": case(callback=SWA),
    "SWA with batch norm": case("Normalized", SWA, sync_batchnorm=True),
    "EMA": case(callback=entry("EMAWeightAveraging", decay=0.7)),
    "thawed backbone": case(callback=entry("BackboneFinetuning", unfreeze_backbone_at_epoch=1)),
    "thawed in a step": case("ThawsItself"),
    "accumulation by epoch": case(callback=entry("GradientAccumulationScheduler", scheduling={"1": 2, "3": 1})),
    "early stopping with min_epochs": case(callback=NEVER_BETTER, min_epochs=3),
    "pruning": case(
        callback=entry("ModelPruning", pruning_fn="l1_unstructured", amount=0.1, use_lottery_ticket_hypothesis=False)
    ),
    "learning rate finder": case(
        "Tunable", entry("LearningRateFinder", num_training_steps=14, min_lr=1e-3, max_lr=0.1)
    ),
    "state in attributes": case("Annealed"),
    "plateau on the training loss": case("Plateau"),
    "chained schedules": case("ChainedSchedules"),
    "change after fit": case("MergesAtTheEnd"),
}
CASES = {
    **STATEFUL,
    "pytorch_lightning": case("OldImport"),
    "hooks, attributes and lists of parameters": case("TouchedParameters"),
    "activation checkpoints": case("Recomputed"),
    "compiled part": case("PartlyCompiled", given={"backend": "eager"}),
    "compiled model": case("wholly_compiled"),
    "line search": case("LineSearch", max_epochs=1, limit_train_batches=2),
    "optimizer that reads the loss": case("OwnOptimizer"),
    "manual plateau": case("ManualPlateau"),
    "one rank stops": case("StopsItself"),
    "early stopping on the training loss": case(
        callback=entry("EarlyStopping", monitor="train_loss", min_delta=0.3, patience=1)
    ),
    "ELU and its relatives": case("Exponential", max_epochs=1),
    "packed GRU": case("Packed", max_epochs=1, limit_train_batches=2, limit_val_batches=0),
    "sparse embedding": case("Sparse"),
    "pictures and histograms": case("Drawing"),
    "objects as arguments": case("FromParts", given=PARTS, stock="from_parts_by_hand"),
    "entries that the model builds": case("BuildsItsOwnParts", given=OWN_PARTS),
    "objects among hyperparameters": case("OddHyperparameters"),
    "rich bar": case("Drawing", entry("RichProgressBar")),
}
WIDER = {
    "activation checkpoints, reentrant": case("Recomputed", given={"how": "reentrant"}),
    "activation checkpoints, sequential": case("Recomputed", given={"how": "sequential"}),
    "Hugging Face's activation checkpoints": case("Transformer", given={"recompute": True}, max_epochs=1),
    "packed LSTM": case("Packed", given={"kind": "LSTM"}, max_epochs=1, limit_train_batches=2, limit_val_batches=0),
    "sparse embedding with SGD": case("Sparse", given={"optimizer": "SGD"}),
    "parametrizations": case("Parametrized"),
    "two optimizers": case("TakingTurns"),
    "example input": case("Summarized"),
    "one cycle": case("Scheduled"),
    "hooks around the step": case("HooksAroundTheStep"),
    "layers in setup": case("LayersInSetup"),
    "layers in configure_model": case("LayersInConfigureModel"),
    "weight averaging": case(callback=entry("WeightAveraging")),
    "tqdm bar": case("Drawing", entry("TQDMProgressBar")),
    "rich summary": case("Drawing", entry("RichModelSummary", max_depth=2)),
    "summary": case("Drawing", entry("ModelSummary", max_depth=-1)),
    "rate monitor": case("Scheduled", entry("LearningRateMonitor", log_momentum=True, log_weight_decay=True)),
    "device monitor": case(callback=entry("DeviceStatsMonitor")),
    "throughput monitor": case(callback=entry("ThroughputMonitor", batch_size_fn="recipes.rows_of", window_size=2)),
    "spike detection": case(callback=entry("SpikeDetection", rtol=1e6)),
    "lambda callback": case(callback=entry("LambdaCallback", on_train_end="recipes.halve_head")),
    "checkpoint on exception": case(callback=entry("OnExceptionCheckpoint", dirpath="rescued")),
    "top checkpoints": case(callback=entry("ModelCheckpoint", monitor="train_loss", save_top_k=2, save_last="link")),
    "timed checkpoints": case(
        callback=entry("ModelCheckpoint", train_time_interval=entry("datetime.timedelta", milliseconds=20))
    ),
    "asynchronous checkpoints": case(callback=entry("ModelCheckpoint"), plugins=[entry("AsyncCheckpointIO")]),
    "time limit": case(max_time="00:01:00:00"),
    "timed validation": case(val_check_interval={"milliseconds": 30}),
    "CSV logger": case(logger=entry("CSVLogger", save_dir="logs")),
    "two loggers with a graph": case(
        "Drawing", logger=[entry("TensorBoardLogger", save_dir="logs"), entry("CSVLogger", save_dir="logs")]
    ),
    "simple profiler": case(profiler="simple"),
    "advanced profiler": case(profiler=entry("AdvancedProfiler", filename="profile")),
    "PyTorch's profiler": case(profiler=entry("PyTorchProfiler", filename="trace")),
    "anomaly detection": case(detect_anomaly=True),
    "deterministic": case(deterministic="warn"),
    "clipping by value": case(gradient_clip_val=0.1, gradient_clip_algorithm="value", accumulate_grad_batches=3),
    "reloaded loaders": case(reload_dataloaders_every_n_epochs=1),
    "development run": case(fast_dev_run=3),
    "barebones": case(barebones=True, num_sanity_val_steps=0, log_every_n_steps=0),
}


def stock(case, folder):
    """It runs in a rank that has no XLA, on the rows that the `trainings` fixture feeds."""
    import contextlib

    from airflow_provider_rayxla.cluster.trainer.builders import trainer_keywords
    from airflow_provider_rayxla.upstream.lightning.scripts import initialize_on_cpu
    from airflow_provider_rayxla.usercode import building

    def batches(rows):
        columns = {name: torch.as_tensor(values) for name, values in encode(rows).items()}
        return [{name: values[at : at + 16] for name, values in columns.items()} for at in range(0, len(rows), 16)]

    with contextlib.chdir(folder):
        lightning.seed_everything(3, verbose=False)
        model = building.resolve(f"recipes:{case['stock'] or case['model']}", "")(
            **({} if case["stock"] else case["given"])
        )
        trainer = lightning.Trainer.__new__(lightning.Trainer)
        initialize_on_cpu(trainer, trainer.__init__, {**trainer_keywords(case["trainer"]), "sync_batchnorm": False})
        loaders = (
            torch.utils.data.DataLoader(one, batch_size=None)
            for one in (batches(points(200))[:12], batches(points(30, seed=1)))
        )
        trainer.fit(model, *loaders)
    return getattr(model, "_orig_mod", model).state_dict(), trainer.global_step


@pytest.fixture(scope="session")
def stock_result(groups, tmp_path_factory):
    """`stock_result(case)` gives stock Lightning's weights and step count, which are computed once for all shapes."""
    results = {}

    def result(case):
        if repr(case) not in results:
            results[repr(case)] = groups("cpu-1-worker")[1].run(stock, case, tmp_path_factory.mktemp("stock"))[0]
        return results[repr(case)]

    return result


@pytest.fixture
def check(trainings, stock_result, tmp_path):
    def compare(shape, case, before=lambda train: None, reference=None):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code" / "notes.txt").write_text("so that relative paths lead into a folder of the run")
        expected, steps = stock_result(reference or case)
        train = trainings(shape, shuffle=False, trainer_kwargs=case["trainer"], model_kwargs=case["given"])

        def run():
            return train(f"recipes:{case['model']}", "one", train.archive(tmp_path / "code"), checkpoint_steps=1)

        before(run)
        result = run()
        assert torch.load(result["last_checkpoint_uri"], weights_only=True)["global_step"] == steps
        torch.testing.assert_close(dict(weights(result)), dict(expected), atol=1e-4, rtol=0)
        return result

    return compare


def wider(*values):
    return pytest.param(*values, marks=pytest.mark.long)


# XLA compiles for each case, so `make test` runs on it only those that the device could change.
ALIKE_ON_XLA = {
    *("accumulation by epoch", "early stopping with min_epochs", "early stopping on the training loss"),
    *("learning rate finder", "chained schedules", "state in attributes", "manual plateau", "thawed in a step"),
    *("objects as arguments", "objects among hyperparameters", "entries that the model builds"),
}


NATIVE_FSDP = "nccl-like-fsdp-2-workers"
NOT_UNDER_NATIVE_FSDP = {
    **dict.fromkeys(("SWA", "SWA with batch norm", "EMA", "weight averaging", "pruning"), "need whole weights"),
    **dict.fromkeys(("sparse embedding", "sparse embedding with SGD"), "have sparse gradients: backbone"),
    "hooks, attributes and lists of parameters": "have hooks, which would never run",
    **{name: "Give NumPy or a logger a" for name, one in (CASES | WIDER).items() if one["model"] == "Drawing"},
    "hooks around the step": "weights and gradients outside a step are DTensors",
}


def in_every_run(shape, name):
    if shape == NATIVE_FSDP:
        return name in ("thawed in a step", "two optimizers", "SWA", "example input")
    return name in CASES and (shape == "nccl-like-2-workers" or (shape == "ddp-2-workers" and name not in ALIKE_ON_XLA))


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        (shape, name) if in_every_run(shape, name) else wider(shape, name)
        for shape in ("ddp-2-workers", "nccl-like-2-workers", "cpu-2-workers", "fsdp-4-devices", NATIVE_FSDP)
        for name in (*CASES, *WIDER)
    ]
    + [pytest.param(*shape.values, name, marks=shape.marks) for shape in ON_GPU for name in CASES],
)
def test_the_weights_are_stock_lightnings(check, shape, name):
    error = shape.startswith(("nccl-like-fsdp", "gpu-fsdp")) and NOT_UNDER_NATIVE_FSDP.get(name)
    with pytest.raises(RankError, match=error) if error else nullcontext():
        check(shape, {**CASES, **WIDER}[name])


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("shape", ["cpu-2-workers", wider("ddp-2-workers")])
def test_they_still_are_after_interruptions_in_mid_epoch_at_an_epochs_end_and_after_the_last_step(
    check, tmp_path, shape, name
):
    trap, trainer = tmp_path / "trap", STATEFUL[name]["trainer"]
    callbacks = [entry("recipes.Interrupt", trap=str(trap)), *trainer.get("callbacks", [])]

    def interrupt(run):
        for at in ("5", "8", "10", "end"):
            trap.write_text(at)
            with pytest.raises(RankError, match="InterruptedError"):
                run()
        trap.unlink()

    result = check(shape, {**STATEFUL[name], "trainer": {**trainer, "callbacks": callbacks}}, interrupt, STATEFUL[name])

    assert result["resumed_from_step"] >= 12


def test_what_needs_a_logger_reaches_the_curves_without_one(trainings):
    options = {**LIMITS, "logger": False, "callbacks": [entry("LearningRateMonitor")]}

    result = trainings("cpu-2-workers", trainer_kwargs=options)("recipes:Drawing")

    assert {"lr-SGD", "val_loss"} <= set(result["progress"]["curves"])


def test_a_batch_size_is_found_on_one_cpu_worker_and_kept_by_a_resume(trainings, tmp_path):
    callbacks = [entry("BatchSizeFinder", max_trials=2), entry("recipes.Interrupt", trap=str(tmp_path / "trap"))]
    options = {"datamodule": None, "trainer_kwargs": {"max_epochs": 3, "callbacks": callbacks}}
    train = trainings("cpu-1-worker", **options)
    undisturbed = train("recipes:SizesItsBatches")
    (tmp_path / "trap").write_text(str(undisturbed["step"] - 1))
    with pytest.raises(RankError, match="InterruptedError"):
        train("recipes:SizesItsBatches", run="one")
    (tmp_path / "trap").unlink()

    resumed = train("recipes:SizesItsBatches", run="one")

    assert resumed["step"] == undisturbed["step"] < 3 * 32 / 2
    assert_identical(weights(resumed), weights(undisturbed))
    with pytest.raises(RankError, match="Batch size finder"):
        trainings("ddp-2-workers", **options)("recipes:SizesItsBatches")


def test_the_users_own_checkpoint_holds_nothing_of_xla_even_among_the_hyperparameters(trainings):
    options = {**LIMITS, "max_epochs": 1, "callbacks": [entry("ModelCheckpoint")]}

    result = trainings("ddp-2-workers", trainer_kwargs=options)("recipes:FromParts", model_kwargs=PARTS)

    (file,) = Path(result["artifacts_uri"]).rglob("*.ckpt")
    assert not [name for name in torch.serialization.get_unsafe_globals_in_checkpoint(file) if "_rebuild" in name]
    assert b"xla:0" not in file.read_bytes()


def test_torchs_own_compiler_is_passed_over_on_xla(trainings):
    train = trainings("ddp-2-workers", trainer_kwargs={**LIMITS, "max_epochs": 1})

    compiled, plain = weights(train("recipes:PartlyCompiled")), weights(train("recipes:Base"))

    assert_identical({name.replace("_orig_mod.", ""): value for name, value in compiled.items()}, dict(plain))


@pytest.mark.parametrize(
    ("model", "without", "recomputing"),
    [
        ("Recomputed", {"how": "not"}, {"how": "plain"}),
        wider("Recomputed", {"how": "not"}, {"how": "reentrant"}),
        ("Transformer", {"recompute": False}, {"recompute": True}),
    ],
)
def test_activation_checkpoints_draw_the_same_dropout_masks_again(trainings, model, without, recomputing):
    train = trainings("ddp-2-workers", trainer_kwargs={**LIMITS, "max_epochs": 1, "limit_val_batches": 0})

    plain, again = (train(f"recipes:{model}", model_kwargs={**one, "dropout": 0.5}) for one in (without, recomputing))

    torch.testing.assert_close(weights(again), weights(plain), atol=1e-5, rtol=0)


def test_batch_norm_inside_an_activation_checkpoint_keeps_stock_lightnings_statistics(check):
    check("fsdp-4-devices", case("Recomputed", given={"norm": True}, max_epochs=1))


@pytest.mark.parametrize("given", [{"optimizer": "SparseAdam"}, {"functional": True}], ids=str)
def test_sparse_tensors_that_xla_lacks_are_refused_before_a_step_and_work_on_the_cpu(check, trainings, given):
    train = trainings("ddp-2-workers")

    with pytest.raises(RankError, match=r"ConfigurationError: .*device='cpu'"):
        train("recipes:Sparse", run="refused", model_kwargs=given)

    assert list(train.run("refused").checkpoints()) == []
    check("cpu-2-workers", case("Sparse", given=given))


@pytest.mark.parametrize("shape", ["ddp-2-workers", "cpu-2-workers"])
def test_bf16_true_rounds_neither_labels_nor_ids(trainings, shape):
    options = {**LIMITS, "max_epochs": 1, "precision": "bf16-true"}

    result = trainings(shape, trainer_kwargs=options)("recipes:Exact", collate="recipes:with_ids")

    assert result["step"] == 4
    assert {tensor.dtype for tensor in weights(result).values()} == {torch.bfloat16}


@pytest.mark.parametrize("shape", ["ddp-2-workers", "cpu-2-workers"])
def test_ranks_that_drift_apart_fail_at_the_first_checkpoint_and_save_none(trainings, shape):
    train = trainings(shape, trainer_kwargs=LIMITS)

    with pytest.raises(RankError, match=r"ReplicaError: .* at step 4, head\.bias on rank 1 differ"):
        train("recipes:Drifting", run="drifting")

    assert list(train.run("drifting").checkpoints()) == []


def test_objects_among_hyperparameters_are_saved_as_descriptions(trainings):
    result = trainings("cpu-2-workers", trainer_kwargs=LIMITS)("recipes:OddHyperparameters")

    saved = torch.load(result["checkpoint_uri"], weights_only=True)["hyper_parameters"]
    assert saved.pop("means")["data"].tolist() == [1, 1, 1]
    assert saved == {
        "make": {"class_path": "functools.partial"},
        "settings": {"class_path": "recipes.Settings", "init_args": {"rate": 0.05}},
        "size": "small",
        "kind": {"class_path": "torch.nn.modules.activation.ReLU"},
        "options": {"scale": 2},
    }
