"""Models whose scores are known beforehand."""

import lightning
import torch
from torchmetrics import MeanMetric, MeanSquaredError, R2Score

TARGETS = [0.0] * 7 + [8.0]


class Constant(lightning.LightningModule):
    """Always says `value`, and logs its RMSE for each batch."""

    def __init__(self, value: float):
        super().__init__()
        self.value, self.unused = value, torch.nn.Parameter(torch.zeros(()))
        self.whole, self.averaged = MeanSquaredError(squared=False), MeanMetric()

    def training_step(self, batch):
        self.log("train_loss", loss := self.unused**2)
        return loss

    def validation_step(self, batch):
        said = torch.full_like(batch["y"], self.value)
        self.log("rmse", rmse := ((said - batch["y"]) ** 2).mean().sqrt())
        self.whole(said, batch["y"])
        self.averaged(rmse)
        self.log_dict({"off": self.whole, "averaged_rmse": self.averaged})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Targets(lightning.LightningDataModule):
    """Its saved hyperparameters do not show `last`."""

    def __init__(self, batch_size: int, last: float = 8.0, shuffle: bool = False):
        super().__init__()
        self.save_hyperparameters("batch_size")
        self.rows, self.shuffle = [{"y": torch.tensor(y)} for y in (*TARGETS[:-1], last)], shuffle

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, self.hparams.batch_size, shuffle=self.shuffle)

    val_dataloader = train_dataloader


class Peaking(Constant):
    """Each of its metrics is the highest after the second epoch, and the lowest after the third."""

    def __init__(self):
        super().__init__(0.0)
        self.fit = R2Score()

    def validation_step(self, batch):
        error = [2.0, 1.0, 3.0][self.current_epoch]
        self.fit(batch["y"] + error, batch["y"])
        self.log("fit", self.fit)
        self.log_dict(dict.fromkeys(("val_auc", "quality"), 1 / error))
