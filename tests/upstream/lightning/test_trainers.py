from contextlib import ExitStack

import lightning
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

from airflow_provider_rayxla.upstream.lightning import trainers


def test_synced_batch_norm_can_be_seen():
    synced = lightning.Trainer(accelerator="cpu", strategy="ddp", sync_batchnorm=True, logger=False)

    assert [trainers.take_batch_norm_sync(synced.strategy) for _ in range(2)] == [True, False]


def test_an_action_follows_each_toggle_until_it_is_undone():
    model, other, trained = BoringModel(), torch.nn.Linear(1, 1), []
    model.trainer = lightning.Trainer(accelerator="cpu", logger=False)
    model.trainer.optimizers = [torch.optim.SGD(one.parameters()) for one in (other, model)]
    optimizer = model.trainer.optimizers[0]

    with ExitStack() as undo:
        trainers.after_toggling_optimizers(model, lambda: trained.append(model.layer.weight.requires_grad), undo)
        model.toggle_optimizer(optimizer)
        model.untoggle_optimizer(optimizer=optimizer)
    model.toggle_optimizer(optimizer)

    assert trained == [False, True]
