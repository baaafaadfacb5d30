"""Models that measure in the ways that people do, on the numbers 1 to `rows`."""

import lightning
import torch
import torch.distributed as dist
import torchmetrics
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score
from torchmetrics.functional.classification import binary_auroc


def labels_and_scores(y):
    return (y * 5 % 7 > 2).long(), (y * 3 % 11) / 11


class Base(lightning.LightningModule):
    """`measure` is its step in validation and in testing."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, y):
        self.log("trained_rows", float(len(y)), on_step=False, on_epoch=True, reduce_fx="sum")
        return self.layer(y[:, None].float()).sum() * 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.layer(batch[:, None].float())
        self.measure(batch.float(), batch_idx)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Logs(Base):
    def __init__(self):
        super().__init__()
        self.config = OmegaConf.create({"unset": "???", "elsewhere": "${hydra:job.name}"})

    def measure(self, y, index):
        self.log("mean", y.mean())
        self.log("rmse", y.square().mean().sqrt(), sync_dist=True)
        self.log("rows", float(len(y)), reduce_fx="sum")
        self.log("largest", y.max(), reduce_fx="max")
        self.log("on_host", y.mean().cpu(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("gathered", self.all_gather(y).std(correction=0))
        if index == 1:
            self.log("second", y.sum())


class TestsItsRank(Base):
    def setup(self, stage):
        self.writer = print if self.global_rank == 0 else None

    def measure(self, y, index):
        self.log("own_part", self.all_gather(y).view(-1, len(y))[self.global_rank].mean() + self.global_rank)
        if self.global_rank == 0 and not self.global_rank and not self.global_rank > 0:
            self.writer(index)
        if self.global_rank == 0 or self.trainer.is_global_zero:
            self.log("by_the_first", y.sum(), reduce_fx="sum", rank_zero_only=True)


class LogsObjects(Base):
    def __init__(self):
        super().__init__()
        self.auc, self.total, self.pearson = BinaryAUROC(), torchmetrics.SumMetric(), torchmetrics.PearsonCorrCoef()
        self.several = torchmetrics.MetricCollection({"accuracy": BinaryAccuracy(), "f1": BinaryF1Score()})
        self.r2 = torchmetrics.R2Score()

    def measure(self, y, index):
        labels, scores = labels_and_scores(y)
        self.auc.update(scores, labels), self.total(y), self.several.update(scores, labels)
        self.pearson.update(scores, y)
        self.log_dict({"auc": self.auc, "total": self.total, "pearson": self.pearson})
        self.log_dict(self.several)
        self.r2.update(torch.stack([scores, y], 1), torch.stack([y, y * y], 1))
        self.log("r2", self.r2)


class AtTheEnd(Base):
    def on_validation_epoch_end(self):
        self.finish()

    on_test_epoch_end = on_validation_epoch_end


class InADict(AtTheEnd):
    def __init__(self):
        super().__init__()
        self.metrics = {"rows": torchmetrics.SumMetric(), "auc": BinaryAUROC()}

    def measure(self, y, index):
        labels, scores = labels_and_scores(y.cpu())
        self.metrics["rows"].update(torch.ones(len(y))), self.metrics["auc"].update(scores, labels)

    def finish(self):
        for name, metric in self.metrics.items():
            self.log(name, metric.compute())
            metric.reset()


class OwnList(AtTheEnd):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def measure(self, y, index):
        self.outputs.append(y)

    def gathered(self, y):
        return y

    def finish(self):
        y, self.outputs = self.gathered(torch.cat(self.outputs)).cpu(), []
        self.log_dict({"mean": y.mean(), "auc": binary_auroc(*labels_and_scores(y)[::-1])})
        self.log("rows", float(len(y)), reduce_fx="sum", sync_dist=True)


class GathersItsList(OwnList):
    def gathered(self, y):
        return self.all_gather(y).flatten()


class GathersItsListByItself(OwnList):
    def gathered(self, y):
        parts = [torch.empty_like(y) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, y)
        return torch.cat(parts)


class Counter(lightning.Callback):
    def __init__(self):
        self.rows = torchmetrics.SumMetric()

    def on_validation_batch_end(self, trainer, module, outputs, batch, *args):
        self.rows.update(torch.ones(len(batch)))

    def on_validation_epoch_end(self, trainer, module):
        module.log("counted", self.rows.compute())
        self.rows.reset()

    on_test_batch_end, on_test_epoch_end = on_validation_batch_end, on_validation_epoch_end


class InACallback(Logs):
    def configure_callbacks(self):
        return Counter()


class CountsByItself(Base):
    seen = 0

    def measure(self, y, index):
        self.seen += len(y)
        self.log("seen", float(self.seen), reduce_fx="max")


class RunningValue(Base):
    def __init__(self, first=0):
        super().__init__()
        self.mean, self.first = torchmetrics.MeanMetric(), first

    def measure(self, y, index):
        self.mean.update(y)
        if index >= self.first:
            self.log("running", self.mean.compute())


class Unreduced(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0))

    def update(self, y):
        self.total = self.total + y.sum()

    def compute(self):
        return self.total


class Averaged(Unreduced):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="mean")


class OwnMean(Base):
    def __init__(self):
        super().__init__()
        self.averaged = Averaged()

    def measure(self, y, index):
        self.averaged.update(y)
        self.log("averaged", self.averaged)


class OwnMetric(Base):
    def __init__(self):
        super().__init__()
        self.unreduced, self.unsynced = Unreduced(), torchmetrics.SumMetric(sync_on_compute=False)

    def measure(self, y, index):
        self.unreduced.update(y), self.unsynced.update(y)
        self.log_dict({"unreduced": self.unreduced, "unsynced": self.unsynced})


class AcrossStages(AtTheEnd):
    """Computes training's metric in validation, and validation's in training."""

    def __init__(self):
        super().__init__()
        self.trained = torchmetrics.MetricCollection({name: torchmetrics.SumMetric() for name in ("trained", "twin")})
        self.validated = torchmetrics.SumMetric()

    def training_step(self, y):
        self.trained.update(y.float())
        return super().training_step(y)

    def measure(self, y, index):
        self.validated.update(y)

    def finish(self):
        self.log_dict(self.trained.compute())

    def on_train_epoch_end(self):
        self.log("validated", self.validated.clone().compute())


class OffByOne(Base):
    def __init__(self):
        super().__init__()
        self.mse = torchmetrics.MeanSquaredError()

    def measure(self, y, index):
        self.mse.update(torch.ones_like(y).bfloat16(), torch.zeros_like(y).bfloat16())
        self.log("mse", self.mse)


class Stream(IterableDataset):
    def __init__(self, values, divides=False):
        self.values, self.divides = values, divides

    def __iter__(self):
        return iter(self.values[dist.get_rank() :: dist.get_world_size()] if self.divides else self.values)


class Numbers(lightning.LightningDataModule):
    def __init__(self, loader="plain", rows=9, batch_size=2):
        super().__init__()
        self.loader, self.values, self.batch_size = loader, list(range(1, rows + 1)), batch_size

    def setup(self, stage):
        self.sampler = DistributedSampler(self.values, shuffle=False)
        self.own = self.values[self.trainer.global_rank :: self.trainer.world_size]

    def train_dataloader(self):
        return DataLoader(range(1, 9), batch_size=2)

    def val_dataloader(self):
        values, size = self.values, self.batch_size
        return {
            "plain": lambda: DataLoader(values, size),
            "in processes": lambda: DataLoader(values, size, num_workers=1, persistent_workers=True),
            "two": lambda: [DataLoader(values, size), DataLoader(Stream(values[:3]), size)],
            "iterable": lambda: DataLoader(Stream(values), size),
            "iterable that divides": lambda: DataLoader(Stream(values, divides=True), size),
            "distributed sampler": lambda: DataLoader(values, size, sampler=self.sampler),
            "generator": lambda: iter(torch.tensor(values).split(size)),
            "columns": lambda: DataLoader(
                [[0, one] for one in values], size, collate_fn=lambda rows: torch.tensor(rows)[:, 1]
            ),
            "by index": lambda: DataLoader(
                [one for at, one in enumerate(values) if at % self.trainer.world_size == self.trainer.global_rank], size
            ),
            "sliced in setup": lambda: DataLoader(self.own, size),
            "streamed from setup": lambda: DataLoader(Stream(self.own), size),
        }[self.loader]()

    test_dataloader = val_dataloader
