"""A checkpoint's model on this process's CPU, called as `Trainer.predict` calls it but with no loop to start."""

import random
import threading
from typing import Any
from unittest import mock

import lightning
import numpy as np
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer import setup
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from airflow_provider_rayxla.store.models.checkpoints import Checkpoint
from airflow_provider_rayxla.usercode import loading

# Loading borrows the process's random generators.
_LOADING = threading.Lock()


def _trainer(precision: Any) -> lightning.Trainer:
    # Private: where torch-xla is installed, this banner asks a cloud's metadata host for TPUs.
    with mock.patch.object(setup, "_log_device_info"):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1,
            precision=precision,
            plugins=[LightningEnvironment()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    trainer.state.fn, trainer.predicting = TrainerFn.PREDICTING, True
    return trainer


class CpuModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.own_record()
        # What a model draws when it is built, and does not save, is then what it was in training.
        with _LOADING, isolate_rng(include_cuda=False):
            # Not seed_everything, which also sets variables of the whole process.
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(record.seed)
            self.trainer = _trainer(record.trainer_kwargs.get("precision") or "32-true")
            self.model = loading.load_model(checkpoint, self._set_up)
        self.trainer.precision_plugin.convert_module(self.model)
        self._takes_index = is_param_in_hook_signature(self.model.predict_step, "batch_idx", min_args=2)
        self._batches = 0
        with torch.inference_mode():
            self.model.on_predict_model_eval()
            self.model.on_predict_start()
            self.model.on_predict_epoch_start()

    def _set_up(self, model: lightning.LightningModule) -> None:
        self.trainer.strategy.connect(model)
        model.trainer = self.trainer
        model.prepare_data()
        model.setup(TrainerFn.PREDICTING)

    @torch.inference_mode()
    def predict(self, batch: Any) -> Any:
        model, precision, index = self.model, self.trainer.precision_plugin, self._batches
        self._batches += 1
        batch = model.on_before_batch_transfer(precision.convert_input(batch), 0)
        batch = model.on_after_batch_transfer(model.transfer_batch_to_device(batch, model.device, 0), 0)
        model.on_predict_batch_start(batch, index)
        with precision.predict_step_context():
            outputs = model.predict_step(batch, index) if self._takes_index else model.predict_step(batch)
        model.on_predict_batch_end(outputs, batch, index)
        return outputs
