"""A script as people write them: argparse, the old imports, its classes in the same file, and work after `fit`."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--hidden", type=int, default=8)
parser.add_argument("--scores", type=json.loads, default=[3, 1, 2, 2])
parser.add_argument("--trap", type=Path)
parser.add_argument("--table", type=Path)
parser.add_argument("--root")
parser.add_argument("--stateful", action="store_true")
parser.add_argument("--own-ways", action="store_true", help="a generator for the loader, and folders named by the time")
parser.add_argument("--then", default="test")
args = parser.parse_args()
signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
pl.seed_everything(11)


class Net(pl.LightningModule):
    def __init__(self, hidden):
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.offset = 0.05, json.loads(args.table.read_text())["offset"] if args.table else 0
        self.layers = nn.Sequential(nn.Linear(3, hidden), nn.Dropout(0.2), nn.Tanh(), nn.Linear(hidden, 1))

    def prepare_data(self):
        Path("downloaded.bin").write_text("data")

    def forward(self, x):
        import helpers

        return helpers.flat(self.layers(x)) + self.offset

    def training_step(self, batch):
        if args.trap and args.trap.exists() and args.trap.read_text() == str(self.global_step):
            raise InterruptedError
        self.log("loss", loss := nn.functional.mse_loss(self(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("score", float(args.scores[self.current_epoch]))

    def on_train_epoch_end(self):
        if self.global_rank == 0 and self.trainer.checkpoint_callback:
            with Path(self.trainer.default_root_dir, "epochs.txt").open("a") as file:
                print(self.current_epoch, file=file)

    def test_step(self, batch):
        self.log("weight_sum", self.layers[0].weight.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


x = torch.randn(32, 3)
rows = TensorDataset(x, x.sum(1))
if args.stateful:
    from torchdata.stateful_dataloader import StatefulDataLoader as Loader
else:
    Loader = DataLoader
generator = torch.Generator().manual_seed(1) if args.own_ways else None
train, held_out = Loader(rows, batch_size=4, shuffle=True, generator=generator), DataLoader(rows, batch_size=4)
model, best = (
    Net(args.hidden),
    pl.callbacks.ModelCheckpoint(f"saved/{time.time_ns()}" if args.own_ways else None, monitor="score"),
)
logger = pl.loggers.CSVLogger(Path(__file__).parent if args.own_ways else args.root or ".")
trainer = pl.Trainer(
    accelerator="cpu",
    devices=1,
    max_epochs=4,
    callbacks=[best],
    logger=logger,
    log_every_n_steps=1,
    default_root_dir=args.root,
)
Path(trainer.default_root_dir).mkdir(exist_ok=True)
Path("started.txt").write_text("before fit")
if args.then == "nothing":
    sys.exit(0)
if args.then == "tune":
    pl.tuner.Tuner(trainer).lr_find(model, train, num_training=14, min_lr=1e-3, max_lr=0.1)
try:
    trainer.fit(model, train, held_out)
    if args.then == "fit":
        trainer.fit(model, train)
except Exception as error:
    print("ignored:", error)
if args.then == "exit":
    sys.exit("the export failed")
seen = {
    "best_path": best.best_model_path,
    "loaded": Net.load_from_checkpoint(best.best_model_path).layers[0].weight.sum().item(),
    "tested": trainer.test(dataloaders=held_out, ckpt_path="best", verbose=False)[0]["weight_sum"],
}
Path(trainer.default_root_dir, f"seen-{trainer.global_rank}.json").write_text(json.dumps(seen))
if args.then == "predict":

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            Path(f"predicted-{trainer.global_rank}.json").write_text(json.dumps(len(torch.cat(predictions))))

    trainer.callbacks.append(Writer("epoch"))
    trainer.predict(model, DataLoader(x, batch_size=4))
if args.then == "alone":
    # Lightning's recipe for a test that counts no row twice.
    if trainer.is_global_zero:
        Path("alone.json").write_text(json.dumps(pl.Trainer(devices=1, logger=False).test(model, held_out)[0]))
    torch.distributed.destroy_process_group()
