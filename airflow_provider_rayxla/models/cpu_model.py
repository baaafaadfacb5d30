"""A checkpoint's model on this process's CPU.

Its hooks are called as `Trainer.predict` calls them, without the cost of starting Lightning's loop for each request.
"""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.models import loading
from airflow_provider_rayxla.strategies.precision import rounding_late


class CpuModel:
    def __init__(self, checkpoint: Checkpoint, *, verifies: bool = True) -> None:
        record = checkpoint.own_record()
        self._precision = record.trainer_kwargs.get("precision") or "32-true"
        self.model = loading.load_model(checkpoint, self._set_up, user=self, verifies=verifies)
        self.trainer.precision_plugin.convert_module(self.model)
        self._takes_index = is_param_in_hook_signature(self.model.predict_step, "batch_idx", min_args=2)
        self._batches = 0
        with torch.inference_mode():
            self.model.on_predict_model_eval()
            self.model.on_predict_start()
            self.model.on_predict_epoch_start()

    def _set_up(self, model: LightningModule, datamodule: LightningDataModule | None) -> None:
        self.trainer = trainer = loading.attach_trainer(model, datamodule, self._precision)
        trainer.state.fn, trainer.predicting = TrainerFn.PREDICTING, True
        trainer.strategy.precision_plugin = rounding_late(trainer.precision_plugin, "cpu")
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
