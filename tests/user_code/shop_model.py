"""One weight for each shop's sales."""

import lightning
import torch


class Sales(lightning.LightningModule):
    def __init__(self, state, lr=0.5):
        super().__init__()
        self.lr, self.sales = lr, torch.nn.Embedding(len(state["shops"]) + 1, 1)
        torch.nn.init.zeros_(self.sales.weight)

    def training_step(self, batch):
        return (self.sales(batch["shop"]).squeeze(1) - batch["y"]).square().mean()

    def validation_step(self, batch):
        self.log("error", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)
