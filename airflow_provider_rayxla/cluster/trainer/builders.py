"""Building the user's model, DataModule and Trainer on a worker."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from airflow_provider_rayxla.cluster.runtime import object_store
from airflow_provider_rayxla.cluster.trainer import internals
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode
from airflow_provider_rayxla.xla import process


def _expect(value: Any, kind: type, argument: str, reference: str) -> Any:
    if not isinstance(value, kind):
        legacy = any(base.__module__.startswith("pytorch_lightning") for base in type(value).__mro__)
        advice = " Import it from `lightning`, not from `pytorch_lightning`." if legacy else ""
        raise ConfigurationError(
            f"{argument} is {reference!r}, which gave {type(value).__name__}, not a {kind.__name__}.{advice}"
        )
    return value


def _shared_memory(values: Sequence[Any]) -> list[Any]:
    leaves: list[Any] = []
    object_store.map_leaves(list(values), leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray | torch.Tensor)]


def build_model(spec: ModelSpec, references: dict[str, Any]) -> LightningModule:
    values = {name: object_store.get(reference) for name, reference in references.items()}
    shared = _shared_memory(list(values.values()))
    with internals.never_copying(values.values()):
        model = _expect(
            building.build(spec.model, {**spec.model_kwargs, **values}, "model"), LightningModule, "model", spec.model
        )
    if any(isinstance(leaf, torch.Tensor) and leaf._version for leaf in shared):
        raise ConfigurationError(
            "The model changed an object argument in place, which all workers share. Clone it first."
        )
    # Small values such as None or 1 are the same object as unrelated hyperparameters, and cost nothing to keep.
    internals.hide_hyperparameters(model, [v for v in values.values() if not isinstance(v, int | None)])
    own_what_changes(model, shared)
    return model  # type: ignore[no-any-return]


def own_what_changes(model: LightningModule, shared: list[Any]) -> None:
    """Copy weights that are views of the object store. Updating those in place would corrupt every worker's.

    Frozen ones too, since a warm start overwrites them and fine-tuning may thaw them.
    """
    starts = (leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf.ctypes.data for leaf in shared)
    ranges = [(start, start + leaf.nbytes) for start, leaf in zip(starts, shared, strict=True)]
    for tensor in model.state_dict(keep_vars=True).values() if ranges else ():
        if isinstance(tensor, torch.Tensor) and any(a <= tensor.data_ptr() < b for a, b in ranges):
            tensor.data = tensor.data.clone()


def build_datamodule(
    spec: ModelSpec, dataset: Dataset | None, code: ArchivedCode | None = None
) -> LightningDataModule | None:
    if spec.datamodule is None:
        return None
    files = {"files": {split: dataset.files(split) for split in dataset.splits}} if dataset else {}
    built = building.build(spec.datamodule, {**spec.datamodule_kwargs, **files}, "datamodule", code)
    return _expect(built, LightningDataModule, "datamodule", spec.datamodule)  # type: ignore[no-any-return]


def _instantiate(value: Any) -> Any:
    """Objects written as in LightningCLI. A bare class name is looked up among Lightning's callbacks and loggers."""
    if isinstance(value, list):
        return [_instantiate(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: _instantiate(item) for key, item in value.items()}
    path = value["class_path"]
    if odd := set(value) - {"class_path", "init_args", "dict_kwargs"}:
        raise ConfigurationError(f"The entry for {path} has the key {min(odd)!r}. Put its arguments under 'init_args'.")
    if "." not in path and ":" not in path:
        path = f"lightning.pytorch.{'loggers' if path.endswith('Logger') else 'callbacks'}.{path}"
    factory = building.resolve(path, "class_path")
    given = _instantiate({**value.get("init_args", {}), **value.get("dict_kwargs", {})})
    return factory(**building.keywords_for(factory, given, "init_args"))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else value if isinstance(value, list) else [value]


def _device_options(strategy: str | None) -> Json:
    if strategy is None:
        return {"accelerator": "cuda" if process.current().device.process_group == "nccl" else "cpu", "devices": 1}
    if not process.current().device.xla:
        return dict(import_module("airflow_provider_rayxla.xla.native").trainer_options(strategy))
    strategies = import_module("airflow_provider_rayxla.xla.strategies")
    return {"strategy": strategies.RayFSDPXLAStrategy() if strategy == "fsdp" else strategies.RayDDPXLAStrategy()}


def build_trainer(
    given: Json, strategy: str | None, callbacks: Sequence[Callback], loggers: Sequence[Any] = ()
) -> Trainer:
    """The user's callbacks and loggers come first, so ours see what they did. No `strategy`: one plain device."""
    # Lightning's banner would say that no TPU is in use, since it knows only its own accelerator.
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(log_every_n_steps|not resumable|does not have many workers).*")
    warnings.filterwarnings("ignore", r".*add the following callbacks: \['Saving'\]")
    options = building.keywords_for(Trainer, _instantiate(given), "trainer_kwargs")
    device = _device_options(strategy)
    own = _as_list(options.get("callbacks"))
    return Trainer(
        **{
            "enable_progress_bar": False,
            "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in own),
            "default_root_dir": tempfile.gettempdir(),
            **options,
            **device,
            "callbacks": [*own, *callbacks],
            "logger": [*_as_list(options.get("logger")), *loggers] or False,
            "plugins": [*_as_list(options.get("plugins")), *device.get("plugins", [])],
        }
    )


def before_placement(trainer: Trainer, action: Callable[[], None]) -> None:
    """Run `action` when the model is complete, `configure_model` included, and still whole on the host."""
    setup = trainer.strategy.setup

    def preceded(trainer: Trainer) -> None:
        action()
        setup(trainer)

    trainer.strategy.setup = preceded  # type: ignore[method-assign]


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A whole copy on the CPU that later steps cannot change."""
    return tensor.detach().clone() if tensor.device.type == "cpu" else tensor.detach().cpu()
