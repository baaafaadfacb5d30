"""The feeds of a training run, fitted to its nodes and its device."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection

from airflow_provider_rayxla.cluster.feed import mixing
from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed, TrainingFeed
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.trainer.cpus import collate_processes
from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.protocol.checkpoint import Mixing
from airflow_provider_rayxla.store.backends.base import format_bytes
from airflow_provider_rayxla.upstream.lightning import loops
from airflow_provider_rayxla.usercode.batching import Batching, make_collate


def _choose_mixing(attempt: Attempt, feed: TrainingFeed) -> Mixing:
    """Choose between a full shuffle and windows of rows.

    A run keeps its first choice. Otherwise a resume on nodes of another size would see some rows twice.
    """
    place, earlier = process.current(), attempt.start.metadata
    workers, size = len(place.group.on_node_of(place.rank)), sum(shard.decoded_size for shard in feed.shards)
    own = mixing.best_for(feed.shards, mixing.room_on_this_node(feed.cache), workers)
    chosen = mixing.narrowest(control.gather("choosing how to shuffle", own))
    # A checkpoint given as `resume_from` may be of another dataset or loader, and then has no order to continue.
    if earlier and earlier.mixing and earlier.global_batch_size and earlier.dataset_uri == attempt.spec.dataset_uri:
        chosen = earlier.mixing
    elif earlier and attempt.start.own and feed.shuffle and not earlier.epoch_end:
        attempt.link.say(
            "The checkpoint is of format 1, which shuffled in another order. The rest of this epoch may repeat some "
            "rows and miss others."
        )
    if chosen.window_rows and feed.shuffle:
        feed.cache.reserved = 2 * workers * chosen.window_rows * size // feed.rows
        feed.cache.make_room(0)
        attempt.link.say(
            f"The training split, {format_bytes(size)}, does not fit a node's cache. Each worker mixes "
            f"{chosen.window_rows:,} rows at a time, from all over the split."
        )
    return chosen


def _pinned(device: torch.device, batch: Any) -> Any:
    # This runs in the feed's thread, which would otherwise initialize CUDA on the node's first GPU.
    torch.cuda.set_device(device)
    return apply_to_collection(batch, torch.Tensor, lambda tensor: tensor.pin_memory(), allow_frozen=True)


def _sender(trainer: Trainer, model: LightningModule) -> Any:
    """A function with which the feed's thread pins a batch or sends it to the device ahead of time, or None.

    There is none if the model overrides a transfer hook, since those expect the batch on the host.
    """
    place, strategy = process.current(), trainer.strategy
    if any(is_overridden(hook, model) for hook in ("on_before_batch_transfer", "transfer_batch_to_device")):
        return None
    if strategy.root_device.type == "cuda":
        return partial(_pinned, strategy.root_device)
    # The hosts of one mesh must compare their batches' shapes first, which they cannot do from a background thread.
    return strategy.replica.placement.send_ahead if place.device.xla and not place.spans_hosts else None  # type: ignore[attr-defined]


def make(
    attempt: Attempt, trainer: Trainer, model: LightningModule
) -> tuple[TrainingFeed | None, EvaluationFeed | None]:
    spec, dataset = attempt.spec, attempt.dataset
    if dataset is None or spec.global_batch_size is None:
        return None, None
    batching = Batching(spec.seed, attempt.link.rank, make_collate(spec.model))
    training = TrainingFeed(dataset, "train", spec.global_batch_size, process.current().world_size, batching)
    attempt.link.say(
        f"Training on {training.rows:,} rows in {len(training):,} batches of {spec.global_batch_size} per epoch. "
        f"The incomplete last batch of {training.rows % spec.global_batch_size} rows is dropped."
    )
    training.shuffle, training.collate_workers = spec.shuffle, spec.collate_workers or collate_processes(spec.shape)
    training.mixing = attempt.mixing = _choose_mixing(attempt, training)
    training.position, training.send = partial(loops.position, trainer), _sender(trainer, model)
    if spec.sample_weight:
        training.weigh_by(spec.sample_weight, partial(control.gather, "summing the weights"))
    elif training.is_mixed_fully:
        # Download in the background, while the device and the model are set up and the sanity check runs.
        training.reader.fetch_soon()
    if not ("val" in dataset.splits and dataset.rows("val") and is_overridden("validation_step", model)):
        return training, None
    validation = EvaluationFeed(dataset, "val", spec.val_batch_size or spec.global_batch_size, batching)
    validation.collate_workers, validation.cache.reserved = training.collate_workers, training.cache.reserved
    return training, validation
