"""Building the user's model, DataModule and Trainer on a worker."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, Checkpoint, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.compile import from_compiled

from airflow_provider_rayxla.cluster.runtime import object_store
from airflow_provider_rayxla.cluster.trainer import evaluation
from airflow_provider_rayxla.distributed import metrics, process
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.strategies import large_models
from airflow_provider_rayxla.strategies.precision import rounding_late
from airflow_provider_rayxla.upstream.lightning import hyperparameters, loaded_models, loggers
from airflow_provider_rayxla.upstream.lightning.scripts import without_device_report
from airflow_provider_rayxla.upstream.pytorch import restore_stock_gru
from airflow_provider_rayxla.usercode import building, objects
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode


def _expect(value: Any, kind: type, argument: str, reference: str) -> Any:
    if not isinstance(value, kind):
        raise ConfigurationError(
            f"{argument} is {reference!r}, which gave {type(value).__name__}, not a {kind.__name__}."
        )
    return value


def _shared_memory(values: Sequence[Any]) -> list[Any]:
    leaves: list[Any] = []
    object_store.map_leaves(list(values), leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray | torch.Tensor)]


def build_model(spec: ModelSpec, references: dict[str, Any], code: ArchivedCode | None = None) -> LightningModule:
    values = {name: object_store.get(reference) for name, reference in references.items()}
    shared = _shared_memory(list(values.values()))
    with hyperparameters.never_copying(values.values()):
        built = objects.build(spec.model, spec.model_kwargs, "model", code, values, lenient=spec.lenient_arguments)
    model = _expect(for_device(built), LightningModule, "model", spec.model)
    # Small values such as None or 1 are the same object as unrelated hyperparameters, and cost nothing to keep.
    hyperparameters.hide_hyperparameters(model, [v for v in values.values() if not isinstance(v, int | None)])
    _copy_shared_weights(model, shared)
    return model  # type: ignore[no-any-return]


def for_device(model: Any) -> Any:
    """Turn a model that `torch.compile` wrapped into a LightningModule. XLA gets the uncompiled model."""
    if loaded_models.uncompiled(model) is model or process.current().device.xla:
        return loaded_models.uncompiled(model)
    return from_compiled(model)


def _copy_shared_weights(model: LightningModule, shared: list[Any]) -> None:
    """Copy weights that are views of an object argument, so that training leaves the argument as it was given.

    Frozen weights are copied too, since a warm start overwrites them and fine-tuning may unfreeze them.
    """
    starts = (leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf.ctypes.data for leaf in shared)
    ranges = [(start, start + leaf.nbytes) for start, leaf in zip(starts, shared, strict=True)]
    if not ranges:
        return
    for tensor in model.state_dict(keep_vars=True).values():
        if isinstance(tensor, torch.Tensor) and any(a <= tensor.data_ptr() < b for a, b in ranges):
            tensor.data = tensor.data.clone()


def build_datamodule(
    spec: ModelSpec, dataset: Dataset | None, code: ArchivedCode | None = None
) -> LightningDataModule | None:
    if spec.datamodule is None:
        return None
    files = {"files": {split: dataset.files(split) for split in dataset.splits}} if dataset else {}
    built = objects.build(
        spec.datamodule, spec.datamodule_kwargs, "datamodule", code, files, lenient=spec.lenient_arguments
    )
    return _expect(built, LightningDataModule, "datamodule", spec.datamodule)  # type: ignore[no-any-return]


class QuietLogger(DummyLogger):
    """Accepts whatever a model logs or plots, and writes nothing."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    @property
    def save_dir(self) -> str:
        return self.folder

    root_dir = log_dir = save_dir


def as_list(value: Any) -> list[Any]:
    """None, one value or any sequence as a list. Hydra, for example, passes sequences of its own class."""
    return (
        [] if value is None else list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    )


def _device_options(strategy: str | None) -> Json:
    if strategy is None:
        return {"accelerator": "cuda" if process.current().device.process_group == "nccl" else "cpu", "devices": 1}
    # Imported here, because a worker needs only one kind, and the XLA strategies import torch-xla.
    if not process.current().device.xla:
        from airflow_provider_rayxla.strategies.native.ddp import trainer_options

        return dict(trainer_options(strategy))
    from airflow_provider_rayxla.strategies.xla.strategies import RayDDPXLAStrategy, RayFSDPXLAStrategy

    return {"strategy": RayFSDPXLAStrategy() if strategy == "fsdp" else RayDDPXLAStrategy()}


def trainer_keywords(given: Json) -> Json:
    return building.keywords_for(Trainer, {}, "trainer_kwargs", ready=objects.keywords_for(Trainer, given))  # type: ignore[no-any-return]


def without_default_bar(options: Json) -> Json:
    """A bar fills the task's log and waits for the device on every step, so there is one only if it is asked for."""
    wanted = any(isinstance(callback, ProgressBar) for callback in as_list(options.get("callbacks")))
    return options if options.get("enable_progress_bar") is not None else {**options, "enable_progress_bar": wanted}


def quieten() -> None:
    # Lightning's tips, and its notes on precision and devices, which do not know this package's strategies.
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(log_every_n_steps|not resumable|does not have many workers).*")
    warnings.filterwarnings("ignore", ".*add the following callbacks")
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")


def initialize(trainer: Trainer, init: Callable[..., None], options: Json, strategy: str | None) -> None:
    """Call the Trainer's `__init__` with this worker's device. Without a `strategy`, it uses one device on its own."""
    quieten()
    device = _device_options(strategy)
    plugins = [*as_list(options.get("plugins")), *device.get("plugins", [])]
    with without_device_report():
        init(**{**without_default_bar(options), **device, "plugins": plugins})
    large_models.accept_meta_models(trainer.strategy)
    metrics.install()
    if strategy:
        evaluation.install(trainer)
    if not process.current().device.xla:
        # Any other Trainer in the user's code has imported torch-xla, if it is installed, which replaces `nn.GRU`.
        restore_stock_gru()
        trainer.strategy.precision_plugin = rounding_late(trainer.precision_plugin, trainer.strategy.root_device.type)


def build_trainer(
    given: Json, strategy: str | None, callbacks: Sequence[Callback], root: Path | None = None
) -> Trainer:
    """The user's callbacks come first, so ours see what they did. Without a `root`, nothing that is logged is kept."""
    options, folder = trainer_keywords(given), str(root or tempfile.gettempdir())
    own = as_list(options.get("callbacks"))
    saves = any(isinstance(callback, Checkpoint) for callback in own)
    defaults = {
        "enable_checkpointing": saves or loggers.uploads_checkpoints(as_list(options.get("logger"))),
        "default_root_dir": folder,
        "logger": None if root else QuietLogger(folder),
    }
    # Lightning searches for a batch size only where no strategy for several processes is in use.
    place = process.current()
    if any(isinstance(one, BatchSizeFinder) for one in own) and place.world_size == 1 and not place.device.xla:
        strategy = None
    trainer = Trainer.__new__(Trainer)
    initialize(trainer, trainer.__init__, {**defaults, **options, "callbacks": [*own, *callbacks]}, strategy)  # type: ignore[misc]
    return trainer
