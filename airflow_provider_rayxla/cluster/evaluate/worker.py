"""What each evaluation worker does."""

import time
from dataclasses import replace
from typing import Any

import lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from airflow_provider_rayxla.cluster.evaluate.loader_sharding import ShardedLoader, can_shard, count_rows
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.train.starting_point import SafeCheckpointIO, local_copy
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.metric_weights import EveryRowOnce, evaluation_feed
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.batch_checks import check_tensors
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint, plain_metrics
from airflow_provider_rayxla.usercode.archived_code import archived_code
from airflow_provider_rayxla.usercode.batching import Batching, make_collate
from airflow_provider_rayxla.xla import control, process


class _Progress(Callback):
    def __init__(self, link: Link, counting: EveryRowOnce) -> None:
        self.link, self.counting, self.rows, self._reported_at = link, counting, 0, 0.0

    def _batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int, *args: Any) -> None:
        self.rows += self.counting.rows_in(index) if self.counting.rows_in else count_rows(batch)
        self.link.tick()
        if time.monotonic() - self._reported_at > 2:
            self._reported_at = time.monotonic()
            total = sum(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)
            self.link.update(
                phase="evaluating", done=index + 1, total=int(total) if total < 1e18 else None, unit="batches"
            )

    on_test_batch_end = on_validation_batch_end = _batch_end  # type: ignore[assignment]


def _redirect(owner: Any, split: str, hook: str, counting: EveryRowOnce, link: Link) -> None:
    """Make `owner`, a DataModule or the model, serve `split` through `hook`, every row to one rank."""
    if not is_overridden(f"{split}_dataloader", owner):
        raise ConfigurationError(f"{type(owner).__name__} has no {split}_dataloader, which split={split!r} needs.")
    original, setup, place = getattr(owner, f"{split}_dataloader"), owner.setup, process.current()

    def loader() -> Any:
        made = original()
        if place.world_size == 1 or place.spans_hosts:
            return made
        if not can_shard(made):
            link.say("WARNING: This loader is used as it is on every rank. Rows count once only if it shares them out.")
            return made
        sharded = ShardedLoader(made, place.world_size, place.rank)
        counting.rows_in = sharded.rows_in
        return sharded

    setattr(owner, hook, loader)
    owner.setup = lambda stage: setup("test" if split == "test" else "validate")


def _uses_test_step(model: LightningModule) -> bool:
    if not is_overridden("test_step", model) and not is_overridden("validation_step", model):
        raise ConfigurationError(f"{type(model).__name__} has neither test_step nor validation_step.")
    return is_overridden("test_step", model)


def work(link: Link, payload: Payload[EvaluateSpec]) -> EvaluateResult:
    storage, place, split = Storage(), process.current(), payload.spec.asked.split
    lightning.seed_everything(payload.metadata.seed, workers=True, verbose=False)
    dataset = Dataset.open(storage, payload.spec.rows) if payload.spec.rows else None
    model = builders.build_model(payload.spec.model, payload.objects)
    code_uri = payload.spec.datamodule_code_uri
    code = archived_code(storage, code_uri) if code_uri else None
    datamodule = builders.build_datamodule(payload.spec.model, dataset, code)
    tests, counting, feed = _uses_test_step(model), EveryRowOnce(None), None
    if dataset is not None and datamodule is None:
        if payload.spec.model.collate is None:
            check_tensors(dataset.columns)
        batching = Batching(payload.metadata.seed, link.rank, make_collate(payload.spec.model))
        feed = evaluation_feed(dataset, split, payload.spec.global_batch_size, batching)
        counting.rows_in = feed.rows_in
    else:
        _redirect(datamodule or model, split, "test_dataloader" if tests else "val_dataloader", counting, link)

    progress = _Progress(link, counting)
    options = payload.trainer_kwargs(xla=place.device.xla)
    trainer = builders.build_trainer(options, payload.spec.shape.strategy, [counting, progress])
    trainer.strategy.checkpoint_io = SafeCheckpointIO(payload.spec.checkpoint_uri)
    path = local_copy(Checkpoint(storage, payload.spec.checkpoint_uri, payload.metadata), payload.job_id)
    try:
        (trainer.test if tests else trainer.validate)(model, feed, ckpt_path=path, verbose=False, datamodule=datamodule)
    finally:
        node_cache.release(path.parent)
    counts = control.gather("counting rows", progress.rows)
    rows = counts[0] if place.spans_hosts else sum(counts)
    return replace(payload.spec.asked, metrics=plain_metrics(trainer.callback_metrics), rows=rows)
