"""Building a model from a checkpoint. It imports torch only once it is called."""

import contextlib
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.checkpoint_files import OPTIMIZERS, read_checkpoint, read_tensors
from airflow_provider_rayxla.models import script_settings
from airflow_provider_rayxla.protocol import script_arguments
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.model import ObjectArgument
from airflow_provider_rayxla.store import object_arguments, private_views
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.strategies.blank_weights import BlankWeights
from airflow_provider_rayxla.usercode import building, objects, scripts
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode, archived_code


def _download(storage: Storage, name: str, record: ObjectArgument, target: Path) -> Path:
    entries = object_arguments.list_files(storage, record["uri"])
    checksum = object_arguments.fetch(storage, record["uri"], target, entries) if entries else None
    object_arguments.check_unchanged(name, record, checksum)
    return target


def _local_path(storage: Storage, name: str, record: ObjectArgument) -> str:
    file = object_arguments.file_name(record["uri"])
    key = object_arguments.folder_key(record["sha256"], file)
    return str(private_views.own_folder(key, lambda to: _download(storage, name, record, to / file)) / file)


def _value(storage: Storage, name: str, record: ObjectArgument, scratch: Path) -> Any:
    if record["uri"].endswith("/"):
        return _local_path(storage, name, record)
    path = _download(storage, name, record, scratch / f"argument-{name}")
    return object_arguments.decode(record["uri"], path, read_tensors)


def uncompiled(model: Any) -> Any:
    """The LightningModule itself, if `model` is what `torch.compile` made of one."""
    return model._orig_mod if type(model).__name__ == "OptimizedModule" else model


def load_weights(model: Any, content: Json) -> Any:
    """As Lightning's `load_from_checkpoint` does it, for a model that is already built."""
    model.configure_model()
    blanks = BlankWeights()
    blanks.fill(model)
    model.on_load_checkpoint(content)
    model.load_state_dict(content["state_dict"], strict=model.strict_loading)
    blanks.loaded(content["state_dict"])
    blanks.check()
    return model


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Borrow the process's generators, so that what a model draws when it is built is what it drew in training."""
    import numpy as np
    import torch
    from lightning.pytorch.utilities.seed import isolate_rng

    with scripts.RUNNING, isolate_rng(include_cuda=False):
        # Not seed_everything, which also sets variables of the whole process.
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        yield


def _from_script(
    storage: Storage, metadata: CheckpointMetadata, code: ArchivedCode, scratch: Path, use: Callable[[scripts.Fit], Any]
) -> Any:
    assert metadata.script is not None
    paths = {name: _local_path(storage, name, record) for name, record in metadata.object_args.items()}
    if metadata.dataset_uri:
        paths[script_arguments.DATASET] = str(Dataset.open(storage, metadata.dataset_uri).local_folder())
    # A copy, because scripts write where they stand.
    folder = shutil.copytree(code.folder, scratch / "working_dir")
    with seeded(metadata.seed), contextlib.chdir(folder):
        return scripts.until_fit(script_arguments.filled(metadata.script, paths), use, code, seed=metadata.seed)


def load_model(checkpoint: Checkpoint, set_up: Callable[[Any, Any], None] = lambda model, data: None) -> Any:
    """`set_up` gets the model, and a script's DataModule, before the weights are loaded."""
    metadata, storage = checkpoint.own_record(), checkpoint.storage
    code = archived_code(storage, metadata.code_uri) if metadata.code_uri else None
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        content = read_checkpoint(checkpoint.fetch(scratch / "model.ckpt"), checkpoint.uri, storage, (OPTIMIZERS,))

        def complete(model: Any, datamodule: Any = None) -> Any:
            model = uncompiled(model)
            if metadata.script:
                script_settings.check_when_loaded(model, metadata.model)
            set_up(model, datamodule)
            try:
                return load_weights(model, content).eval()
            except RuntimeError as error:
                if "Unexpected key" not in str(error):
                    raise
            _add_layers(model, datamodule)
            return load_weights(model, content).eval()

        building.import_all(metadata.imports, code)
        if metadata.script:
            assert code is not None
            return _from_script(storage, metadata, code, scratch, lambda fit: complete(fit.model, fit.datamodule))
        values = {name: _value(storage, name, record, scratch) for name, record in metadata.object_args.items()}
        lenient = metadata.lenient_arguments
        return complete(objects.build(metadata.model, metadata.model_kwargs, "model", code, values, lenient=lenient))


def attach_trainer(model: Any, datamodule: Any, precision: Any = None) -> Any:
    """Give the model a Trainer on this CPU, as its hooks expect, and return that."""
    from lightning import Trainer

    trainer = Trainer.__new__(Trainer)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    scripts.on_this_cpu(trainer, trainer.__init__, {"precision": precision, **quiet})  # type: ignore[misc]
    trainer.strategy.connect(model)
    model.trainer, trainer.datamodule = trainer, datamodule  # type: ignore[attr-defined]
    return trainer


def _add_layers(model: Any, datamodule: Any) -> None:
    """For a model that makes its layers in `setup`, perhaps sized by the data."""
    own = model._trainer
    attach_trainer(model, datamodule)
    for owner in filter(None, (datamodule, model)):
        owner.prepare_data()
        owner.setup("fit")
    model.trainer = own
