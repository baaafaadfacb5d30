"""Rebuilding a checkpoint's model: run its archived code with the recorded arguments, then load the weights.

Importing this module does not import PyTorch, so that Airflow's side can open checkpoints too.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.reading import OPTIMIZERS, read_checkpoint, read_tensors, with_objects
from airflow_provider_rayxla.protocol import script_arguments
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ChangedModelError
from airflow_provider_rayxla.protocol.model import ObjectArgument
from airflow_provider_rayxla.store import node_cache, object_arguments, private_folders
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.upstream.lightning import loaded_models
from airflow_provider_rayxla.upstream.lightning.scripts import initialize_for_inference
from airflow_provider_rayxla.usercode import building, objects, scripts
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode, archived_code
from airflow_provider_rayxla.usercode.seeding import seeded

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule, Trainer


def load_model(
    checkpoint: Checkpoint,
    set_up: Callable[[Any, Any], None] = lambda model, data: None,
    user: object = None,
    *,
    verifies: bool = True,
) -> Any:
    """The model on the CPU, in evaluation mode. `set_up` gets it and a script's DataModule before the weights load.

    With a `user`, the archived code and the arguments' files stay only for as long as that object lives.
    """
    # These import torch, which must be there before its generator can be seeded.
    from airflow_provider_rayxla.checkpoints import proofs
    from airflow_provider_rayxla.models import script_data
    from airflow_provider_rayxla.upstream import modules

    metadata, storage = checkpoint.own_record(), checkpoint.storage
    code = archived_code(storage, metadata.code_uri, user) if metadata.code_uri else None
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        content = read_checkpoint(checkpoint.fetch(scratch / "model.ckpt"), checkpoint.uri, storage, (OPTIMIZERS,))

        def with_weights(model: Any, datamodule: Any = None) -> Any:
            model, proof = loaded_models.uncompiled(model), content.get(proofs.KEY)
            before_setup = modules.settings_of(model)
            set_up(model, datamodule)
            _load_into(model, datamodule, with_objects(content, code))
            if verifies and proof:
                _verify(partial(proofs.verify, proof, model, before_setup, metadata, code), model, datamodule)
            return model

        def from_script(fit: scripts.Fit) -> Any:
            if verifies and script_data.KEY in content:
                script_data.check(content[script_data.KEY], fit, metadata.model)
            return with_weights(fit.model, fit.datamodule)

        folder = private_folders.folder_for(user) if metadata.object_args else scratch
        paths = {name: _download(storage, name, record, folder) for name, record in metadata.object_args.items()}
        with seeded(metadata.seed):
            building.import_all(metadata.imports, code)
        if metadata.script:
            assert code is not None
            return _run_script(storage, metadata, code, paths, from_script)
        values = {name: _argument(metadata.object_args[name], path) for name, path in paths.items()}
        with seeded(metadata.seed):
            lenient = metadata.lenient_arguments
            return with_weights(
                objects.build(metadata.model, metadata.model_kwargs, "model", code, values, lenient=lenient)
            )


def _load_into(model: Any, datamodule: Any, content: Json) -> None:
    try:
        load_weights(model, content).eval()
        return
    except RuntimeError as error:
        if "Unexpected key" not in str(error):
            raise
    _run_setup_hooks(model, datamodule)
    load_weights(model, content).eval()


def _verify(replay: Callable[[], None], model: Any, datamodule: Any) -> None:
    """A step may need a Trainer. One is made only then, since that is slow where torch-xla is installed."""
    with contextlib.suppress(ChangedModelError):
        replay()
        return
    with loaded_models.trainer_restored(model):
        attach_trainer(model, datamodule)
        replay()


def _run_script(
    storage: Storage,
    metadata: CheckpointMetadata,
    code: ArchivedCode,
    arguments: dict[str, Path],
    use: Callable[[scripts.Fit], Any],
) -> Any:
    assert metadata.script is not None
    paths = {name: str(path) for name, path in arguments.items()}
    with contextlib.ExitStack() as stack:
        if metadata.dataset_uri:
            folder = Dataset.open(storage, metadata.dataset_uri).local_folder()
            stack.callback(node_cache.let_go, folder)
            paths[script_arguments.DATASET] = str(folder)
        # Scripts write logs and other files into the current folder, so this one runs in a copy.
        stack.enter_context(code.entered(copy=True))
        stack.enter_context(seeded(metadata.seed))
        return scripts.until_fit(script_arguments.filled(metadata.script, paths), use, code, seed=metadata.seed)


def _download(storage: Storage, name: str, record: ObjectArgument, folder: Path) -> Path:
    target = Path(tempfile.mkdtemp(dir=folder), object_arguments.file_name(record["uri"]))
    return object_arguments.download(storage, name, record, target)


def _argument(record: ObjectArgument, path: Path) -> Any:
    """An object argument as the model's constructor gets it: a folder as its path, and a file as its content."""
    if record["uri"].endswith("/"):
        return str(path)
    value = object_arguments.decode(record["uri"], path, read_tensors)
    path.unlink()
    return value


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


def attach_trainer(model: LightningModule, datamodule: LightningDataModule | None, precision: Any = None) -> Trainer:
    """Give the model a Trainer on this CPU, as its hooks expect, and return that Trainer."""
    from lightning.pytorch import Trainer

    trainer = Trainer.__new__(Trainer)
    initialize_for_inference(trainer, trainer.__init__, {"precision": precision}, "cpu")  # type: ignore[misc]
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
