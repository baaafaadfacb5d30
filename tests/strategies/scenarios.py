"""What the ranks of a group run. With `strategy=None` it is the eager reference: stock Lightning on the CPU."""

import warnings

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Dataset, IterableDataset

from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.xla import RayDDPXLAStrategy, RayFSDPXLAStrategy
from tests.strategies import modules

STRATEGIES = {"ddp": RayDDPXLAStrategy, "fsdp": RayFSDPXLAStrategy}


def trainer(strategy, **options):
    device = {"strategy": STRATEGIES[strategy]()} if strategy else {"accelerator": "cpu", "devices": 1}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(**{"max_epochs": 2, "num_sanity_val_steps": 0, **quiet, **device, **options})


def build(strategy, module):
    """Every rank is seeded differently, so each scenario also shows that all start from rank 0's weights."""
    torch.manual_seed(process.current().rank if strategy else 0)
    return module()


def fit(strategy, module, **options):
    model = build(strategy, module)
    trainer(strategy, **options).fit(model, modules.Data())
    return model.state_dict()


def measure(strategy):
    """The eager reference also gives the loss of each row of the last training batch."""
    losses = []

    class RowLosses(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            losses[:] = [module.loss([column[[row]] for column in batch]).item() for row in range(len(batch[0]))]

    model = build(strategy, modules.Measured)
    run = trainer(strategy, num_sanity_val_steps=2, callbacks=[] if strategy else [RowLosses()])
    run.fit(model, modules.Data())
    fitted = {name: value.item() for name, value in run.callback_metrics.items()}
    return {
        "fit": fitted,
        "last_losses": torch.tensor(losses),
        "validate": run.validate(model, modules.Data(), verbose=False)[0],
        "test": run.test(model, modules.Data(), verbose=False)[0],
        "predict": torch.cat(run.predict(model, modules.Data())),
    }


def stop_early(strategy):
    run = trainer(strategy, max_epochs=20, callbacks=[EarlyStopping("loss", min_delta=0.03, patience=1)])
    run.fit(build(strategy, modules.Measured), modules.Data())
    return run.current_epoch


def stop_on_the_last_rank(hook):
    """The flag is set from outside the classes of the model and of the callbacks."""
    model = build("ddp", modules.Measured)
    run = trainer("ddp", val_check_interval=2)
    setattr(model, hook, lambda *_: setattr(run, "should_stop", run.should_stop or run.global_rank == 1))
    run.fit(model, modules.Data())
    return run.global_step


def save_and_resume(strategy, path):
    first = trainer(strategy, max_epochs=1)
    first.fit(build(strategy, modules.Scheduled), modules.Data())
    first.save_checkpoint(path)
    return resume(strategy, path)


def resume(strategy, path):
    model = modules.Scheduled()
    trainer(strategy).fit(model, modules.Data(), ckpt_path=path)
    return model.state_dict()


def clip_opposite_gradients(algorithm):
    class Opposed(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            return (self.weight * (10, -8)[self.global_rank]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    model = Opposed()
    trainer("ddp", max_steps=1, gradient_clip_val=1, gradient_clip_algorithm=algorithm).fit(model, modules.Data())
    return -model.weight.item()


def batch_norm_of_ddp(world):
    """PyTorch's DDP by hand: each rank normalizes its own rows, and rank 0's running statistics are kept."""
    model = build(None, modules.Normalized)
    optimizer, (x, y) = model.configure_optimizers(), modules.rows()
    for start in [*range(0, modules.ROWS, modules.BATCH)] * 2:
        optimizer.zero_grad()
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        for rank in reversed(range(world)):
            model.load_state_dict(before, strict=False)
            own = slice(start + rank, start + modules.BATCH, world)
            (model.loss((x[own], y[own])) / world).backward()
        optimizer.step()
    return model.state_dict()


def dropout_masks(strategy):
    masks = []

    class Dropping(modules.Plain):
        def training_step(self, batch):
            masks.append(torch.nn.functional.dropout(torch.ones(64, device=self.device)).cpu().tolist())
            return self.loss(batch)

    torch.manual_seed(0)
    trainer(strategy, max_epochs=2, limit_train_batches=2).fit(Dropping(), modules.Data())
    return masks


def shares_per_device(path):
    """For parameters, gradients and Adam's state: the part of their elements that one device holds."""
    import torch_xla

    shares = {}

    def share(tensors):
        tensors = list(tensors)
        torch_xla.sync()
        pieces = torch_xla._XLAC._get_local_shards(tensors)
        return sum(shards[0][0].numel() for shards in pieces) / sum(tensor.numel() for tensor in tensors)

    class Wide(modules.Plain):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(8, 250), torch.nn.Linear(250, 8)

        def on_train_batch_end(self, *args):
            states = self.trainer.optimizers[0].state.values()
            shares["parameters", self.global_step] = share(self.parameters())
            shares["gradients", self.global_step] = share(parameter.grad for parameter in self.parameters())
            shares["adam", self.global_step] = share(
                state[key] for state in states for key in ("exp_avg", "exp_avg_sq")
            )

    first = trainer("fsdp", max_epochs=1)
    first.fit(Wide(), modules.Data())
    first.save_checkpoint(path)
    trainer("fsdp").fit(Wide(), modules.Data(), ckpt_path=path)
    return shares


def matrix_products(strategy, precision):
    import torch_xla

    graphs = []

    class Traced(modules.Plain):
        def training_step(self, batch):
            loss = self.loss(batch)
            graphs.append(torch_xla._XLAC._get_xla_tensors_hlo([loss]))
            return loss

    trainer(strategy, precision=precision, max_steps=1).fit(Traced(), modules.Data())
    return {line.split("=")[1].split("[")[0].strip() for line in graphs[0].splitlines() if " dot(" in line}


def compilations_by_epoch(strategy, folder):
    counts = []

    class Counting(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            counts.append(trainer.strategy.diagnostics()["compilations"])

        on_train_end = on_train_epoch_start

    class Fresh(modules.Measured):
        """Of a size that no other scenario has compiled."""

        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(8, 12), torch.nn.Linear(12, 8)

    options = {"logger": CSVLogger(folder), "log_every_n_steps": 3, "enable_progress_bar": True}
    run = trainer(strategy, max_epochs=7, callbacks=[Counting()], **options)
    run.fit(build(strategy, Fresh), modules.Data())
    return counts, run.strategy.diagnostics()


def fit_on(batches_of_rank, module=modules.Plain, **options):
    """Returns the step count, the warnings and the diagnostics."""
    run = trainer("ddp", max_epochs=1, use_distributed_sampler=False, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.fit(module(), batches_of_rank(process.current().rank))
    return run.global_step, [str(warning.message) for warning in caught], run.strategy.diagnostics()


def batch(rows=8):
    return [column[:rows] for column in modules.rows()]


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (batch() for _ in range(self.count))


class Broken(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            raise OSError("unreadable sample")
        return batch()


def loader(dataset):
    return DataLoader(dataset, batch_size=None)


def fit_without_exchange():
    from unittest import mock

    with mock.patch("airflow_provider_rayxla.distributed.control.sum_in_place"):
        return fit("ddp", modules.Plain)


def graph_of_recomputing(reentrant):
    import torch_xla
    from torch.utils.checkpoint import checkpoint

    x = torch.ones(3).to(torch_xla.device()).requires_grad_()
    loss = checkpoint(lambda values: values.tanh().square(), x, use_reentrant=reentrant).sum()
    loss.backward()
    return torch_xla._XLAC._get_xla_tensors_hlo([loss, x.grad])
