import pytest
import torch
from torchmetrics.functional.classification import binary_auroc

from tests.support.data import points
from tests.support.datasets import make_dataset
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
