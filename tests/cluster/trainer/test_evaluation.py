import pytest
import torch
from torchmetrics.functional.classification import binary_auroc

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.protocol.scoring import Batches
from tests.support.data import points
from tests.support.datasets import make_dataset
from tests.support.ranks import ON_GPU, RankError
from tests.user_code.features import encode


@pytest.mark.parametrize(("rows", "batch", "sync_dist"), [(5, 4, False), (5, 4, True), (5, 2, False), (1, 8, False)])
@pytest.mark.parametrize("shape", ["ddp-2-workers", "cpu-2-workers"])
def test_every_validation_row_counts_once_on_two_workers(trainings, tmp_path, shape, rows, batch, sync_dist):
    val = encode(points(rows, seed=4))
    dataset = make_dataset(tmp_path / "store", rows_per_shard=2, train=encode(points(8)), val=val)
    options = {"dataset_uri": dataset.uri, "global_batch_size": batch, "trainer_kwargs": {"max_epochs": 1}}

    metrics = trainings(shape)("odd_models:Counting", model_kwargs={"sync_dist": sync_dist}, **options)["metrics"]

    y = torch.tensor(val["y"])
    auc = binary_auroc(torch.tensor(val["x"][:, 0]).sigmoid(), (y > 0).long()).item()
    mean, total = y.mean().item(), y.sum().item()
    assert metrics == pytest.approx(
        {"mean": mean, "metric_mean": mean, "metric_total": total, "rows": rows, "auc": auc}, abs=1e-6
    )


SHAPES = ["nccl-like-2-workers", "ddp-2-workers", "nccl-like-fsdp-2-workers"]
MODELS = [
    *("Logs", "LogsObjects", "InADict", "InACallback", "OwnList", "GathersItsList", "GathersItsListByItself"),
    *("CountsByItself", "RunningValue", "OwnMetric", "OwnMean", "TestsItsRank"),
]
LOADERS = ["in processes", "two", "iterable", "iterable that divides", "distributed sampler", "generator"]
LOADERS += ["columns", "by index"]


def measure(strategy, model, stage="test", given=None, data=None, **options):
    """On a rank: the metrics, and the rows that its steps got. Without a strategy, stock Lightning computes them."""
    import evaluated_models
    import lightning

    from airflow_provider_rayxla.cluster.trainer import builders

    options = {"max_epochs": 1, "num_sanity_val_steps": 0, "logger": False, "enable_checkpointing": False, **options}
    options |= {"enable_progress_bar": False, "enable_model_summary": False}
    rows = []

    class Noting(getattr(evaluated_models, model)):
        def measure(self, y, index):
            rows.extend(y.tolist())
            super().measure(y, index)

    trainer = (
        builders.build_trainer(options, strategy, []) if strategy else lightning.Trainer(accelerator="cpu", **options)
    )
    getattr(trainer, stage)(Noting(**given or {}), datamodule=evaluated_models.Numbers(**data or {}))
    return {name: value.item() for name, value in trainer.callback_metrics.items()}, rows


@pytest.fixture
def compare(groups):
    def run(shape, model, **options):
        strategy, ranks = groups(shape)
        ((expected, _),) = groups("cpu-1-worker")[1].run(measure, None, model, **options)
        results = ranks.run(measure, strategy, model, **options)
        # Training's own values are combined when a checkpoint is saved.
        ours = {name: value for name, value in results[0][0].items() if name != "trained_rows"}
        expected.pop("trained_rows", None)
        assert expected
        assert ours == pytest.approx(expected, abs=1e-5, rel=1e-5)
        return ours, [rows for _, rows in results]

    return run


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("shape", [*SHAPES, *ON_GPU])
def test_metrics_of_9_rows_are_those_of_one_process(compare, shape, model):
    compare(shape, model, stage="fit" if shape == "ddp-2-workers" else "test")


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("model", ["Logs", "OwnList"])
def test_they_are_with_any_kind_of_loader(compare, model, loader):
    metrics, _ = compare("cpu-2-workers", model, data={"loader": loader})

    assert metrics.get("rows/dataloader_idx_0") == 9 or metrics["rows"] == (12 if loader == "two" else 9)


@pytest.mark.parametrize("rows", [2, 3, 7, 8])
@pytest.mark.parametrize("loader", ["plain", "iterable"])
def test_a_padding_batch_counts_in_no_metric(compare, loader, rows):
    metrics, (first, second) = compare(SHAPES[2], "LogsObjects", data={"loader": loader, "rows": rows})

    assert metrics["total"] == sum(range(rows + 1))
    assert rows == 2 or first != second


def test_a_limit_and_a_sanity_check_count_the_batches_of_all_workers(compare):
    metrics, _ = compare(
        "cpu-2-workers", "Logs", stage="fit", limit_val_batches=4, num_sanity_val_steps=2, max_epochs=2
    )

    assert metrics["rows"] == 8


def test_a_metric_is_right_in_another_stage_than_the_one_that_updated_it(compare):
    assert compare("cpu-2-workers", "AcrossStages", stage="fit")[0] == {"trained": 36, "twin": 36, "validated": 45}


@pytest.mark.parametrize("model", ["Logs", "LogsObjects"])
@pytest.mark.parametrize("shape", SHAPES)
def test_steps_that_only_log_divide_the_batches_after_the_first(compare, shape, model):
    assert compare(shape, model)[1] == [[1, 2, 3, 4, 5, 6], [1, 2, 7, 8, 9]]


@pytest.mark.parametrize("model", ["Logs", "OwnList"])
@pytest.mark.parametrize("loader", ["sliced in setup", "streamed from setup"])
def test_a_loader_that_was_divided_beforehand_is_refused(compare, model, loader):
    with pytest.raises(RankError, match=r"gives each worker other batches.*not in setup"):
        compare("cpu-2-workers", model, data={"loader": loader, "rows": 8})


def test_a_running_value_that_begins_in_a_later_batch_is_refused(compare):
    with pytest.raises(RankError, match="Compute it in on_test_epoch_end"):
        compare("cpu-2-workers", "RunningValue", given={"first": 4})


@pytest.mark.parametrize("shape", ["cpu-1-worker", "ddp-2-workers"])
def test_a_metrics_sum_survives_bf16_true(groups, shape):
    strategy, ranks = groups(shape)

    metrics, _ = ranks.run(measure, strategy, "OffByOne", data={"rows": 601, "batch_size": 1}, precision="bf16-true")[0]

    assert metrics == {"mse": 1}


def test_a_sum_that_training_logs_covers_the_rows_of_all_workers(trainings):
    train = trainings("cpu-2-workers", datamodule="evaluated_models:Numbers", trainer_kwargs={"max_epochs": 1})

    assert train("evaluated_models:Logs")["metrics"]["trained_rows"] == 8


def test_val_batch_size_sets_the_batches_of_validation(trainings):
    result = trainings("cpu-2-workers")("recipes:Base", val_batch_size=4, trainer_kwargs={"max_epochs": 1})

    assert open_checkpoint(result).record.scoring.batches == Batches(rows=30, count=8, size=4)
