"""Rebuilding a checkpoint's model: run its archived code with the recorded arguments, then load the weights.

Importing this module does not import PyTorch, so that Airflow's side can open checkpoints too.
"""

from __future__ import annotations

import contextlib
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.reading import OPTIMIZERS, read_checkpoint, read_tensors
from airflow_provider_rayxla.models import script_settings
from airflow_provider_rayxla.protocol import script_arguments
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.model import ObjectArgument
from airflow_provider_rayxla.store import object_arguments, private_views
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.upstream.lightning import loaded_models
from airflow_provider_rayxla.upstream.lightning.scripts import initialize_on_cpu
from airflow_provider_rayxla.usercode import building, objects, scripts
from airflow_provider_rayxla.usercode.archived_code import PROCESS_LOCK, ArchivedCode, archived_code

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer


def load_model(
    checkpoint: Checkpoint, set_up: Callable[[Any, Any], None] = lambda model, data: None, user: object = None
) -> Any:
    """The model on the CPU, in evaluation mode. `set_up` gets it and a script's DataModule before the weights load.

    With a `user`, the archived code stays loaded only for as long as that object lives.
    """
    metadata, storage = checkpoint.own_record(), checkpoint.storage
    code = archived_code(storage, metadata.code_uri, user) if metadata.code_uri else None
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        content = read_checkpoint(checkpoint.fetch(scratch / "model.ckpt"), checkpoint.uri, storage, (OPTIMIZERS,))

        def with_weights(model: Any, datamodule: Any = None) -> Any:
            model = loaded_models.uncompiled(model)
            if metadata.script:
                script_settings.check_when_loaded(model, metadata.model)
            set_up(model, datamodule)
            try:
                return load_weights(model, content).eval()
            except RuntimeError as error:
                if "Unexpected key" not in str(error):
                    raise
            _run_setup_hooks(model, datamodule)
            return load_weights(model, content).eval()

        building.import_all(metadata.imports, code)
        if metadata.script:
            assert code is not None
            return _from_script(storage, metadata, code, lambda fit: with_weights(fit.model, fit.datamodule))
        values = {name: _argument(storage, name, record, scratch) for name, record in metadata.object_args.items()}
        lenient = metadata.lenient_arguments
        model = objects.build(metadata.model, metadata.model_kwargs, "model", code, values, lenient=lenient)
        return with_weights(model)


def _from_script(
    storage: Storage, metadata: CheckpointMetadata, code: ArchivedCode, use: Callable[[scripts.Fit], Any]
) -> Any:
    assert metadata.script is not None
    paths = {name: _argument_path(storage, name, record) for name, record in metadata.object_args.items()}
    if metadata.dataset_uri:
        paths[script_arguments.DATASET] = str(Dataset.open(storage, metadata.dataset_uri).local_folder())
    # Scripts write logs and other files into the current folder, so this one runs in a copy.
    with code.entered(copy=True), seeded(metadata.seed):
        return scripts.until_fit(script_arguments.filled(metadata.script, paths), use, code, seed=metadata.seed)


def _argument(storage: Storage, name: str, record: ObjectArgument, scratch: Path) -> Any:
    """An object argument as the model's constructor gets it: a folder as its path, and a file as its content."""
    if record["uri"].endswith("/"):
        return _argument_path(storage, name, record)
    path = _download(storage, name, record, scratch / f"argument-{name}")
    return object_arguments.decode(record["uri"], path, read_tensors)


def _argument_path(storage: Storage, name: str, record: ObjectArgument) -> str:
    file = object_arguments.file_name(record["uri"])
    key = object_arguments.folder_key(record["sha256"], file)
    return str(private_views.own_folder(key, lambda to: _download(storage, name, record, to / file)) / file)


def _download(storage: Storage, name: str, record: ObjectArgument, target: Path) -> Path:
    uri = object_arguments.source_of(record)
    entries = object_arguments.list_files(storage, uri)
    checksum = object_arguments.fetch(storage, uri, target, entries) if entries else None
    object_arguments.check_unchanged(name, record, checksum)
    return target


def load_weights(model: Any, content: Json) -> Any:
    """Load a checkpoint's weights as Lightning's `load_from_checkpoint` does, into a model that is already built."""
    from airflow_provider_rayxla.strategies.large_models import ModelBuilder  # imports torch

    model.configure_model()
    blanks = ModelBuilder()
    blanks.fill(model)
    model.on_load_checkpoint(content)
    model.load_state_dict(content["state_dict"], strict=model.strict_loading)
    blanks.loaded(content["state_dict"])
    blanks.check()
    return model


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global RNGs for the block, so that building a model draws the same numbers as it did in training."""
    import numpy as np
    import torch
    from lightning.pytorch.utilities.seed import isolate_rng

    with PROCESS_LOCK, isolate_rng(include_cuda=False):
        # `seed_everything` would also set environment variables, which would outlast the block.
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        yield


def attach_trainer(model: LightningModule, datamodule: LightningDataModule | None, precision: Any = None) -> Trainer:
    """Give the model a Trainer on this CPU, as its hooks expect, and return that Trainer."""
    from lightning.pytorch import Trainer

    trainer = Trainer.__new__(Trainer)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    initialize_on_cpu(trainer, trainer.__init__, {"precision": precision, **quiet})  # type: ignore[misc]
    trainer.strategy.connect(model)
    model.trainer, trainer.datamodule = trainer, datamodule  # type: ignore[attr-defined]
    return trainer


def _run_setup_hooks(model: LightningModule, datamodule: LightningDataModule | None) -> None:
    """For a model that creates layers in `setup`, perhaps with sizes that it takes from the data."""
    with loaded_models.trainer_restored(model):
        attach_trainer(model, datamodule)
        for owner in filter(None, (datamodule, model)):
            owner.prepare_data()
            owner.setup("fit")
