import lightning
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class Sentiment(lightning.LightningModule):
    def __init__(self, pretrained):
        """`pretrained` arrives as a local folder."""
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)
        # XLA compiles the plain operations itself. Kernels from the hub know no XLA device.
        plain = {"attn_implementation": "eager", "use_kernels": False}
        self.network = AutoModelForSequenceClassification.from_pretrained(pretrained, **plain).train()

    def training_step(self, batch):
        return self.network(**batch).loss

    def validation_step(self, batch):
        self.log("val_accuracy", (self.network(**batch).logits.argmax(1) == batch["labels"]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


class Reviews(lightning.LightningDataModule):
    def __init__(self, files, batch_size: int, length: int):
        """`files` has the Parquet URIs of each split."""
        super().__init__()
        self.files, self.batch_size, self.length = files, batch_size, length

    def _collate(self, rows):
        # Always padded to one length, because XLA compiles anew for each shape.
        options = {"padding": "max_length", "max_length": self.length, "truncation": True, "return_tensors": "pt"}
        tokens = self.trainer.lightning_module.tokenizer([row["text"] for row in rows], **options)
        return {**tokens, "labels": torch.tensor([row["label"] for row in rows])}

    def _loader(self, split, **options):
        rows = pd.concat(map(pd.read_parquet, self.files[split])).to_dict("records")
        return torch.utils.data.DataLoader(rows, self.batch_size, collate_fn=self._collate, **options)

    def train_dataloader(self):
        return self._loader("train", shuffle=True, drop_last=True)

    def val_dataloader(self):
        return self._loader("val")
