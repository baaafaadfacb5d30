import lightning
import torch


class Embedding(lightning.LightningModule):
    """Its predictions are as large as its rows, and cost almost nothing to make."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def predict_step(self, batch):
        return self.layer(batch["x"])

    def training_step(self, batch):
        return self.predict_step(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
