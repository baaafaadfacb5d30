"""An ordinary LightningModule. It knows nothing of Airflow, Ray or XLA."""

import lightning
import torch
from features import BUCKETS, CATEGORIES
from torch import nn
from torchmetrics.classification import BinaryAUROC


class DelayModel(lightning.LightningModule):
    def __init__(self, vocabulary, hidden: int = 64, width: int = 8, lr: float = 3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.embeddings = nn.ModuleList(nn.Embedding(len(values) + 1, width) for values in vocabulary.values())
        self.head = nn.Sequential(nn.Linear(width * len(vocabulary), hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.auc = BinaryAUROC(validate_args=False)

    def forward(self, codes):
        embedded = [embedding(codes[:, index]) for index, embedding in enumerate(self.embeddings)]
        return self.head(torch.cat(embedded, dim=1)).squeeze(1)

    def training_step(self, batch):
        return nn.functional.binary_cross_entropy_with_logits(self(batch["codes"]), batch["late"])

    def validation_step(self, batch):
        self._score("val", batch)

    def test_step(self, batch):
        self._score("test", batch)

    def predict_step(self, batch):
        return {"chance_late": self(batch["codes"]).sigmoid()}

    def _score(self, split, batch):
        logits = self(batch["codes"])
        self.auc.update(logits.sigmoid(), batch["late"].long())
        self.log(f"{split}_auc", self.auc)
        self.log(f"{split}_loss", nn.functional.binary_cross_entropy_with_logits(logits, batch["late"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def hashed_delay_model():
    return DelayModel({name: list(range(BUCKETS)) for name in CATEGORIES})
