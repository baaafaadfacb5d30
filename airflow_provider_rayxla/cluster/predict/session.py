"""One `Trainer.predict` that lasts as long as its worker, so that the model moves to the device only once."""

import queue
import threading
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning_utilities.core.apply_func import apply_to_collection

from airflow_provider_rayxla.checkpoints.restoring import local_copy
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.cluster.trainer.trained import Verifying, with_model
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.predict import PredictSpec
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.usercode.scripts import Fit


class _Inbox:
    def __init__(self) -> None:
        self.batches: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def __len__(self) -> int:
        # With no length, Lightning would wait for the next batch before it ran this one.
        return 2**31 - 1

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.batches.get()


class Session(Callback):
    def __init__(self, payload: Payload[PredictSpec]) -> None:
        self._inbox = _Inbox()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._path = local_copy(payload.checkpoint, payload.job_id)
        threading.Thread(target=self._serve, args=(payload,), daemon=True).start()

    def _serve(self, payload: Payload[PredictSpec]) -> None:
        def predict(call: Fit) -> None:
            xla, verifying = process.current().device.xla, Verifying(payload)
            trainer = builders.build_trainer(payload.trainer_kwargs(xla=xla), "ddp" if xla else None, [verifying, self])
            trainer.strategy.checkpoint_io = verifying.reader
            trainer.predict(call.model, self._inbox, return_predictions=False, ckpt_path=self._path)

        try:
            with_model(payload, predict)
        except BaseException as error:
            self._outbox.put(error)

    def on_predict_start(self, *args: Any) -> None:
        node_cache.release(self._path.parent)

    def on_predict_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *args: Any) -> None:
        self._outbox.put(apply_to_collection(outputs, torch.Tensor, lambda tensor: tensor.cpu()))

    def predict(self, batch: Any) -> Any:
        self._inbox.batches.put(batch)
        outputs = self._outbox.get()
        if isinstance(outputs, BaseException):
            self._outbox.put(outputs)
            raise outputs
        return outputs
