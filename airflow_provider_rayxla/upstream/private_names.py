"""The private names of Lightning, PyTorch, torchmetrics, torch-xla and Ray that this package relies on.

Assigning to a name that is gone, or overriding it, raises no error, and training would go wrong silently. So every
worker checks the names in `process.start`. Importing this module imports none of the libraries.
"""

import dis
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from airflow_provider_rayxla.devices.base import Device, GradientPath
from airflow_provider_rayxla.devices.versions import TESTED, installed
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some


@dataclass(frozen=True)
class Owner:
    """A module, class or function, with the names that it has or that its code sets, separated by spaces."""

    path: str
    names: str
    needed_on: Callable[[Device], bool] = lambda device: True


def _on_xla(device: Device) -> bool:
    return device.xla


def _without_xla(device: Device) -> bool:
    return not device.xla


_FSDP = "torch.distributed.fsdp._fully_shard"
_PL = "lightning.pytorch"
_LOGGING = f"{_PL}.trainer.connectors.logger_connector"

# Lightning's loops and connectors are private as a whole, so their names are here even without an underscore.
OWNERS = {
    "lightning": [
        Owner("lightning.fabric.utilities.data", "_set_sampler_epoch"),
        Owner("lightning.fabric.utilities.distributed:_DatasetSamplerWrapper", "_sampler reset"),
        Owner(f"{_PL}:LightningModule", "_device _dtype _hparams _hparams_initial _trainer"),
        Owner(f"{_PL}:Trainer", "_checkpoint_connector _data_connector _logger_connector _results _teardown"),
        Owner(f"{_PL}:Trainer", "fit_loop predict_loop test_loop validate_loop"),
        Owner(f"{_PL}.callbacks:BatchSizeFinder", "_batch_arg_name _early_exit"),
        Owner(f"{_PL}.callbacks:EarlyStopping", "_evaluate_stopping_criteria"),
        Owner(f"{_PL}.callbacks:LearningRateFinder", "_early_exit"),
        Owner(f"{_PL}.callbacks:ModelCheckpoint", "_monitor_candidates"),
        Owner(f"{_PL}.callbacks:StochasticWeightAveraging", "_accumulate_grad_batches _scheduler_state"),
        Owner(f"{_PL}.core.mixins.hparams_mixin", "copy"),
        Owner(f"{_PL}.loggers:MLFlowLogger", "_log_model _mlflow_client"),
        Owner(f"{_PL}.loggers:TensorBoardLogger", "_experiment"),
        Owner(f"{_PL}.loggers:WandbLogger", "_log_model"),
        Owner(f"{_PL}.loggers.csv_logs:ExperimentWriter", "metrics_file_path metrics_keys"),
        Owner(
            f"{_PL}.loops:_FitLoop",
            "_can_stop_early _combined_loader _load_combined_loader_states _restarting _resuming_from_checkpoint "
            "combined_loader epoch_loop on_advance_end on_advance_start on_run_end on_run_start reset "
            "reset_restart_stage run setup_data skip",
        ),
        Owner(
            f"{_PL}.loops:_TrainingEpochLoop",
            "_broadcast_sigterm_tensor _get_monitor_value _on_after_fetch _on_before_fetch _results "
            "_should_check_val_fx batch_progress on_advance_end reset reset_restart_stage restarting val_loop",
        ),
        Owner(
            f"{_PL}.loops:_EvaluationLoop",
            "_combined_loader _evaluation_step _is_sequential _results inference_mode max_batches on_run_end reset "
            "reset_restart_stage restarting run setup_data",
        ),
        Owner(f"{_PL}.loops:_PredictionLoop", "inference_mode"),
        Owner(f"{_PL}.loops.progress:_BatchProgress", "current"),
        Owner(f"{_PL}.loops.progress:_ProcessedTracker", "ready"),
        Owner(f"{_PL}.strategies:ParallelStrategy", "_layer_sync"),
        Owner(f"{_PL}.trainer.connectors.checkpoint_connector:_CheckpointConnector", "dump_checkpoint"),
        Owner(f"{_PL}.trainer.connectors.data_connector:_DataConnector", "prepare_data"),
        Owner(f"{_LOGGING}.logger_connector:_LoggerConnector", "_progress_bar_metrics progress_bar_metrics", _on_xla),
        Owner(
            f"{_LOGGING}.logger_connector:_LoggerConnector",
            "epoch_end_reached on_epoch_end reset_metrics reset_results update_eval_epoch_metrics",
        ),
        Owner(f"{_PL}.trainer.call", "_call_callback_hooks _call_lightning_module_hook"),
        Owner(f"{_LOGGING}.result", "convert_tensors_to_scalars", _on_xla),
        Owner(f"{_LOGGING}.result:_Metadata", "is_max_reduction is_mean_reduction is_min_reduction on_epoch reduce_fx"),
        Owner(f"{_LOGGING}.result:_ResultCollection", "_forked_name batch_size dataloader_idx log"),
        Owner(f"{_LOGGING}.result:_Metadata", "dataloader_idx fx metric_attribute sync"),
        Owner(f"{_LOGGING}.result:_Sync", "no_op should"),
        Owner(f"{_LOGGING}.result:_ResultMetric", "cumulated_batch_size is_tensor meta to value"),
        Owner(f"{_PL}.trainer.setup", "_log_device_info"),
        Owner(f"{_PL}.trainer.setup:_init_debugging_flags", "_val_check_time_interval"),
        Owner(f"{_PL}.utilities.parsing", "copy"),
    ],
    "ray": [
        Owner("ray._private.accelerators.tpu", "wait_for_tpu_vfio_ready", lambda device: device.released_late),
        Owner("ray.dashboard.modules.job.common", "JOB_ACTOR_NAME_TEMPLATE SUPERVISOR_ACTOR_RAY_NAMESPACE"),
        Owner("ray.train.v2.api.data_parallel_trainer:DataParallelTrainer", "_create_default_callbacks"),
    ],
    "torch": [
        Owner("torch", "_C _VF _register_device_module _utils"),
        Owner("torch:Tensor", "_backward_hooks _make_wrapper_subclass _post_accumulate_grad_hooks _version"),
        Owner("torch._C", "_disabled_torch_function_impl _swap_tensor_impl"),
        Owner("torch._C:_VariableFunctions", "_pack_padded_sequence", _on_xla),
        Owner("torch._dynamo:OptimizedModule", "_orig_mod"),
        Owner("torch._ops:OpOverload", "_schema"),
        Owner(f"{_FSDP}._fsdp_param:FSDPParam", "_param_fqn", _without_xla),
        Owner(f"{_FSDP}._fsdp_param_group", "foreach_reduce", _without_xla),
        Owner("torch.distributed.tensor:DTensor", "__create_chunk_list__", _without_xla),
        Owner("torch.distributed._functional_collectives", "wait_tensor", _on_xla),
        Owner("torch._utils", "_get_restore_location"),
        Owner("torch.nn:Module", "_buffers _forward_hooks _forward_pre_hooks _modules _parameters"),
        Owner("torch.nn:MultiheadAttention", "_reset_parameters"),
        Owner("torch.nn.utils.prune:BasePruningMethod", "_tensor_name"),
        Owner("torch.utils._python_dispatch", "TorchDispatchMode"),
        Owner("torch.utils._pytree", "tree_leaves tree_map_only"),
        Owner("torch.utils.checkpoint", "CheckpointFunction"),
        Owner("torch.utils.checkpoint", "_CheckpointFrame detach_variable", _on_xla),
    ],
    "torchmetrics": [
        Owner("torchmetrics:Metric", "_computed _defaults _dtype _forward_cache _reductions _sync_dist _update_count"),
        Owner("torchmetrics:MetricCollection", "_enable_compute_groups _groups _groups_checked"),
    ],
    "torch-xla": [
        Owner(
            "torch_xla:_XLAC",
            "_check_tensor_need_materialization _get_local_shard_replica_and_indices _get_local_shards "
            "_get_xla_sharding_spec",
            _on_xla,
        ),
        Owner(
            "torch_xla._internal.pjrt",
            "initialize_multiprocess",
            lambda device: device.gradient_path(1) is GradientPath.COLLECTIVE,
        ),
        Owner("torch_xla._patched_functions:_pathch_module", "_orig", _on_xla),
    ],
}


def _functions(owner: Any) -> Iterator[Any]:
    members = [one for kind in owner.__mro__ for one in vars(kind).values()] if isinstance(owner, type) else [owner]
    for member in members:
        parts = (member.fget, member.fset) if isinstance(member, property) else (member,)
        yield from (inspect.unwrap(part) for part in parts if inspect.isfunction(part))


def _sets(function: Any, name: str) -> bool:
    """Whether the function assigns to an attribute `name`, or has that name as a string.

    This reads the bytecode, because making an instance such as a Trainer is slow and has side effects.
    """
    code = function.__code__
    return name in code.co_consts or (
        name in code.co_names
        and any(step.opname == "STORE_ATTR" and step.argval == name for step in dis.get_instructions(code))
    )


def _gone_from(owner: Owner) -> list[str]:
    path = owner.path.replace(":", ".")
    try:
        found = pkgutil.resolve_name(owner.path if ":" in owner.path else f"{owner.path}:")
    except AttributeError:
        return [path]
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            raise
        return [path]
    functions = list(_functions(found))
    has = {*dir(found), *getattr(found, "__dataclass_fields__", ()), *getattr(found, "__annotations__", ())}
    absent = (name for name in owner.names.split() if name not in has)
    return [f"{path}.{name}" for name in absent if not any(_sets(function, name) for function in functions)]


def gone(library: str, device: Device | None = None) -> list[str]:
    """The names that the installed `library` lacks, of those that `device` needs. Imports their modules."""
    needed = (owner for owner in OWNERS[library] if device is None or owner.needed_on(device))
    return list(dict.fromkeys(name for owner in needed for name in _gone_from(owner)))


def require(libraries: Iterable[str], device: Device | None = None) -> None:
    """Raise `ConfigurationError` if one of the libraries lacks a name that `device` needs."""
    for library in libraries:
        if names := gone(library, device):
            raise ConfigurationError(
                f"{library} {installed([library])[library]} has no {name_some(names, 10)}, which "
                f"airflow-provider-rayxla relies on. Install {library}=={TESTED[library]}, the version that is tested."
            )
