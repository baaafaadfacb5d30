import enum
import zlib
from collections import defaultdict
from pathlib import Path

import lightning
import numpy as np
import pyarrow.parquet
import torch
from models import Regression
from torchmetrics import MeanMetric, SumMetric
from torchmetrics.classification import BinaryAUROC


class Scripted(Regression):
    """Its validation score follows a script, one entry per validation. None stands for NaN."""

    def __init__(self, scores):
        super().__init__()
        self.scores = list(scores)

    def validation_step(self, batch):
        score = self.scores[0] if not self.trainer.sanity_checking else 0
        self.log("score", float("nan" if score is None else score))

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.scores.pop(0)


class Diverging(Regression):
    def __init__(self, weights_too: bool):
        super().__init__()
        self.weights_too = weights_too

    def training_step(self, batch):
        bad = float("nan") if self.current_epoch else 1.0
        return self.loss(batch) * bad if self.weights_too else self.loss(batch) + bad


class Metered(Regression):
    """Counts what the device did from its third step to its tenth, between two of the timed reports."""

    def on_train_batch_start(self, batch, index):
        import torch_xla
        from torch_xla.debug import metrics

        from airflow_provider_rayxla.cluster.train.progress import Reporting

        reporting = next(callback for callback in self.trainer.callbacks if isinstance(callback, Reporting))
        reporting._reported_at = float("inf")
        torch_xla.core.xla_model.wait_device_ops()
        counts = [(metrics.metric_data(name) or [0])[0] for name in ("TransferFromDeviceTime", "ExecuteTime")]
        counts.append(metrics.counter_value("MarkStep") or 0)
        if index == 2:
            self.before = counts
        if index == 10:
            self.counted = {
                "transfers": counts[0] - self.before[0],
                "syncs_per_step": (counts[2] - self.before[2]) / 8,
                "graphs_per_step": (counts[1] - self.before[1]) / 8,
            }

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(batch), prog_bar=True)
        return loss

    def on_train_epoch_end(self):
        self.log_dict({name: float(count) for name, count in self.counted.items()})


class Kind(enum.Enum):
    WIDE = 1


class Scaler:
    def __init__(self):
        self.calls, self.mean = 0, torch.zeros(2)


class WithObjects(Regression):
    """It keeps objects of its own wherever a checkpoint has room for them."""

    def __init__(self, kind=Kind.WIDE, folder=Path("data"), activation=torch.nn.ReLU):
        super().__init__()
        self.save_hyperparameters()
        self.scaler, self.counts = Scaler(), defaultdict(int)

    def get_extra_state(self):
        return self.scaler

    def set_extra_state(self, state):
        self.scaler = state

    def on_train_batch_end(self, *args):
        self.scaler.calls += 1
        self.counts[self.current_epoch] += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["more"] = self.counts, {Kind.WIDE: np.arange(2)}, np.ones(1)

    def on_load_checkpoint(self, checkpoint):
        self.counts, self.by_kind, self.ones = checkpoint["more"]


class Unsavable(Regression):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["kind"] = lambda: Kind.WIDE

    def training_step(self, batch):
        raise AssertionError("a step was taken")


class Counting(Regression):
    def __init__(self, sync_dist: bool):
        super().__init__()
        self.sync_dist = sync_dist
        self.mean, self.total, self.auc = MeanMetric(), SumMetric(), BinaryAUROC(validate_args=False)

    def validation_step(self, batch):
        y = batch["y"]
        self.mean.update(y)
        self.total.update(y)
        self.auc.update(batch["x"][:, 0].sigmoid(), (y > 0).long())
        self.log_dict({"metric_mean": self.mean, "metric_total": self.total, "auc": self.auc})
        self.log("mean", y.mean(), sync_dist=self.sync_dist)
        self.log("rows", float(len(y)), reduce_fx="sum", sync_dist=self.sync_dist)

    test_step = validation_step


class Receiving(Regression):
    """Fails unless each kind of object argument arrived whole, and arrays without a copy."""

    def __init__(self, big, crc, arrays, safe, tensors, table, settings, state, raw, folder, listed):
        super().__init__()
        self.save_hyperparameters()
        assert zlib.crc32(self.hparams.big.data) == crc and big.nbytes == 800_000_000
        assert self.hparams.big is big and not big.flags.owndata and not big.flags.writeable
        assert arrays["a"].tolist() == [1, 2] and table["c"].to_pylist() == [3] and settings == {"k": [None]}
        assert safe["w"].dtype == torch.bfloat16 and tensors["nested"][0].tolist() == [[5.0]]
        assert state["means"].dtype == np.float32 and raw == b"\0raw" and len(listed) == 50_000
        assert Path(folder, "sub", "f.txt").read_text() == "in a folder"
        self.shift = torch.nn.Parameter(tensors["shift"])

    def forward(self, x):
        return super().forward(x) + self.shift


class FromFiles(lightning.LightningDataModule):
    def __init__(self, files):
        super().__init__()
        self.files = files

    def setup(self, stage):
        rows = [row for uri in self.files[stage] for row in pyarrow.parquet.read_table(uri).to_pylist()]
        self.rows = [{name: torch.tensor(value) for name, value in row.items()} for row in rows]

    def test_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, batch_size=2)
