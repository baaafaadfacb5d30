import os
import time

import lightning
import torch


class Line(lightning.LightningModule):
    """Its job fails at the step that the variable STOP_AT names."""

    def __init__(self, state):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(len(state["means"]), 1))

    def loss(self, batch):
        return (self.layers(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    def training_step(self, batch):
        if str(self.global_step) == os.environ.get("STOP_AT"):
            time.sleep(5)  # for the last checkpoint's upload
            raise InterruptedError
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]
