"""What the hosts of one mesh run. On the CPU no mesh spans processes, so each gets its place and its own mesh."""

import random
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import lightning
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from airflow_provider_rayxla.devices.base import GradientPath
from airflow_provider_rayxla.distributed import process, shards
from tests.strategies.scenarios import trainer


@contextmanager
def one_mesh():
    """Gives the list of the graphs that the host runs."""
    import torch_xla

    from airflow_provider_rayxla.strategies.xla import gradients

    graphs, sync = [], torch_xla.sync

    def noting(*args, **kwargs):
        pending = [one for one in noting.watched() if torch_xla._XLAC._check_tensor_need_materialization([one])[0]]
        graphs.append(torch_xla._XLAC._get_graph_hash(pending) if pending else None)
        sync(*args, **kwargs)

    noting.watched, noting.graphs = list, graphs
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(process.current().device, "gradient_path", lambda _: GradientPath.MESH))
        # The gradients of separate meshes cannot meet.
        stack.enter_context(mock.patch.object(gradients, "prove", lambda _: None))
        stack.enter_context(mock.patch.object(torch_xla, "sync", noting))
        yield noting


class Noisy:
    """Rows that are drawn as they are read, as by an augmentation."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.rand(8) + random.random() + np.random.rand()


class DropsLayers(lightning.LightningModule):
    def __init__(self, fails=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.fails, self.seen, self.shardings = fails, [], []

    def training_step(self, x):
        if self.fails and self.global_rank == 1 and self.global_step == 1:
            self.trainer.strategy.replica.sync = mock.Mock(side_effect=AssertionError("a program was run alone"))
            raise ZeroDivisionError
        if self.fails and self.global_step == 1:
            raise KeyError
        for layer, chance in zip(self.layers, (random.random(), np.random.rand(), torch.rand(())), strict=True):
            x = layer(x).tanh() if chance < 0.5 else layer(x)
        return x.square().mean()

    def on_before_batch_transfer(self, batch, index):
        self.seen.append(batch.sum().item())
        return batch

    def validation_step(self, x):
        self.shardings.append((len(x), shards.is_split(x)))
        self.log("loss", self.layers[0](x).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(*, same_validation=True, fails=False, folder=None):
    rank = process.current().rank
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
    model, rows = DropsLayers(fails), torch.arange(56.0).view(7, 8) + (0 if same_validation else rank)
    saving = [lightning.pytorch.callbacks.OnExceptionCheckpoint(folder)] if folder else []
    with one_mesh() as sync:
        sync.watched = lambda: [one for one in model.parameters() if one.is_xla]
        run = trainer("fsdp", max_epochs=1, callbacks=saving, enable_checkpointing=bool(saving))
        try:
            run.fit(model, DataLoader(Noisy(), batch_size=4), DataLoader(rows, batch_size=4))
        finally:
            # A real worker ends after an error, with its patches in place. This one goes on to the next test.
            run.strategy._undo.close()
    return {"graphs": sync.graphs, "seen": model.seen[:3], "shardings": model.shardings}


def fit_with_a_bar():
    """What the host runs and reads, in order. The bar is on the first host alone."""

    class Logs(DropsLayers):
        def training_step(self, x):
            self.log("train", loss := super().training_step(x), prog_bar=True, on_epoch=True)
            return loss

        def on_train_batch_end(self, *_):
            self.log("pending", self.layers[0].weight.sum(), prog_bar=True)

    item, reads = torch.Tensor.item, []

    def noting(tensor):
        reads.extend([(run.global_step, len(sync.graphs))] * tensor.is_xla)
        return item(tensor)

    with one_mesh() as sync, mock.patch.object(torch.Tensor, "item", noting):
        run = trainer("fsdp", max_epochs=1, limit_val_batches=0, enable_progress_bar=True)
        run.fit(Logs(), DataLoader(Noisy(), batch_size=4))
    return reads, sorted(run.progress_bar_metrics)


def all_reduce_directly():
    with one_mesh():
        torch.distributed.all_reduce(torch.ones(2, device="xla"))


def gather_from_both_hosts():
    """Each host is shown only the piece of its own device."""
    from airflow_provider_rayxla.upstream import pytorch_xla

    value = torch.arange(-7.0, 8).view(5, 3).bfloat16()
    split, regions = pytorch_xla.send(value), pytorch_xla.regions
    own = regions(split)[process.current().rank]
    with one_mesh(), mock.patch.object(shards, "regions", lambda _: [own]):
        return shards.whole(split), value


def step_of_fsdp():
    """The program of one step, before the compiler has split it."""
    import torch_xla

    class Reading(DropsLayers):
        def on_after_backward(self):
            self.program = torch_xla._XLAC._get_xla_tensors_hlo([one.grad for one in self.parameters()])

    model = Reading()
    trainer("fsdp", max_steps=1, limit_val_batches=0).fit(model, DataLoader(Noisy(), batch_size=12))
    by_rows = re.findall(r"f32\[12,8\].* custom-call\(.*\"Sharding\", sharding=\{devices=\[4,1\]", model.program)
    return len(by_rows), model.program.count(" opt-barrier(")


def compilations_of_a_save(path):
    import torch_xla.debug.metrics as met

    counts = []

    class Saves(lightning.Callback):
        def on_train_epoch_end(self, run, module):
            run.strategy.replica.sync()
            before = met.metric_data("CompileTime")[0]
            run.save_checkpoint(path)
            counts.append(met.metric_data("CompileTime")[0] - before)

    trainer("fsdp", limit_val_batches=0, callbacks=[Saves()]).fit(DropsLayers(), DataLoader(Noisy(), batch_size=24))
    return counts
