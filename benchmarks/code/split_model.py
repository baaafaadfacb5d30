"""One of four `cpu` workers under FSDP, with 2 GB of weights and Adam's state. It watches its own memory."""

import json
import sys
import tempfile
import time
from pathlib import Path

import lightning
import torch
from one_worker import training_of

from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.shape import Shape

WIDTH, LAYERS = 2048, 42


class Deep(lightning.LightningModule):
    def configure_model(self):
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, WIDTH))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_start(self):
        note("starting")


peaks, times = {}, {}


def status(name):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(name))
    return int(line.split()[1]) * 1024


def note(phase):
    """The kernel's own record of the peak since the last call."""
    peaks[phase] = status("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")


def main(root, group, rank, options):
    import ray.train.torch

    # Ray's strategy asks its worker for the device, and there is none here.
    ray.train.torch.get_device = lambda: torch.device("cpu")
    shape, model = Shape("cpu", 4, 1, "fsdp"), ModelSpec("__main__:Deep")
    training = training_of(root, model, {}, (shape, group, rank), options, max_epochs=options.pop("epochs"))
    import airflow_provider_rayxla.checkpoints.shard_writing
    import airflow_provider_rayxla.strategies.native.fsdp  # noqa: F401
    from airflow_provider_rayxla.cluster.train.saving import Saving

    save = Saving._save

    def timed(name, function):
        torch.distributed.barrier()
        start = time.perf_counter()
        function()
        times[name] = time.perf_counter() - start

    def whole_file(trainer):
        with tempfile.NamedTemporaryFile() as file:
            trainer.save_checkpoint(file.name, weights_only=False)
            if rank == 0:
                training.store.storage.upload(file.name, f"{root}/synchronous.ckpt")

    def watched(saving, trainer, **options):
        note("training")
        timed("stall", lambda: save(saving, trainer, **options))
        timed("upload", saving.attempt.publisher.close)
        note("saving")
        if trainer.global_step == 1 and not saving.spec.warm_start:
            timed("file", lambda: whole_file(trainer))

    Saving._save = watched
    note("importing")
    idle = status("VmRSS")
    result = training.train()
    above = {phase: peak - idle for phase, peak in peaks.items()}
    print(json.dumps({"peaks": above, "times": times, "uri": result and result.checkpoint_uri}))


main(sys.argv[1], sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4]))
