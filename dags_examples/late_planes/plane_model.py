import lightning
import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC


class LateModel(lightning.LightningModule):
    def __init__(self, features: int = 6):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
        self.auc = BinaryAUROC(validate_args=False)

    def training_step(self, batch):
        return nn.functional.binary_cross_entropy_with_logits(self.layers(batch["x"]), batch["late"])

    def validation_step(self, batch):
        self.auc.update(self.layers(batch["x"]).sigmoid(), batch["late"].long())
        self.log("val_auc", self.auc)

    def predict_step(self, batch):
        return {"chance_late": self.layers(batch["x"]).sigmoid()}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)
