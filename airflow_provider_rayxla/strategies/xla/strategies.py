"""Lightning strategies for Ray Train workers on XLA devices.

torch-xla is imported only once a Trainer runs, so these classes can be imported and pickled in a driver.
"""

from __future__ import annotations

import copy
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from airflow_provider_rayxla.distributed import metrics, process, seeds, shards, values
from airflow_provider_rayxla.strategies import decisions, loaders, split_state
from airflow_provider_rayxla.strategies.environment import WorkerEnvironment
from airflow_provider_rayxla.strategies.host_exchanges import HostExchanges
from airflow_provider_rayxla.strategies.large_models import ModelBuilder, SplitsModel
from airflow_provider_rayxla.strategies.xla import mesh_seeds
from airflow_provider_rayxla.strategies.xla.plugins import WorkerAccelerator, for_xla
from airflow_provider_rayxla.upstream.lightning import logged_values, loops, trainers

if TYPE_CHECKING:
    from airflow_provider_rayxla.strategies.xla.replica import Replica


def _copied_to_host(module: torch.nn.Module) -> torch.nn.Module:
    copies: dict[int, Any] = {id(one): one.cpu() for one in module.buffers()}
    copies |= {id(one): torch.nn.Parameter(shards.whole(one), one.requires_grad) for one in module.parameters()}
    return copy.deepcopy(module, copies).cpu()


class RayDDPXLAStrategy(HostExchanges, ParallelStrategy):
    """Data-parallel training: every device holds the whole model, and gradients are averaged after each backward pass.

    Use it inside a `TorchTrainer` with `XLAConfig`, and leave the Trainer's `accelerator` and `devices` alone.
    """

    strategy_name = "ray_ddp_xla"
    is_distributed = True
    shards_parameters: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__(accelerator=WorkerAccelerator(), cluster_environment=WorkerEnvironment())
        self._replica: Replica | None = None
        self._accumulating = False
        self._batch_index = 0
        self._syncs_norms = False
        self._undo = ExitStack()
        self._waiting: dict[Tensor, Any] = {}

    @property
    def replica(self) -> Replica:
        if self._replica is None:
            place = process.start()
            # This imports torch-xla, which must wait until the worker has its variables.
            from airflow_provider_rayxla.strategies.xla.replica import Replica

            self._replica = Replica(place, shard=self.shards_parameters)
        return self._replica

    @property
    def root_device(self) -> torch.device:
        return self.replica.placement.device

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        ParallelStrategy.precision_plugin.fset(self, for_xla(plugin))  # type: ignore[attr-defined]

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        # Hosts of one mesh must run equal shapes, which uneven last batches would break, so each evaluates all rows.
        if process.current().spans_hosts and not self._trainer.training:
            return {"num_replicas": 1, "rank": 0}
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def diagnostics(self) -> dict[str, Any]:
        """`compilations`, `compile_seconds`, `cpu_fallbacks` by operation, and the `warning` if there was one."""
        return self.replica.diagnostics.report()

    # Setting up and tearing down

    def setup(self, trainer: Trainer) -> None:
        self._syncs_norms = trainers.take_batch_norm_sync(self) or self._syncs_norms
        if self.shards_parameters:
            self.replica.check_can_shard()
        loops.install(trainer)
        metrics.install()
        self.replica.forget_bounds()
        if process.current().spans_hosts and trainer.progress_bar_callback:
            logged_values.read_bar_values_together(self._undo)
        else:
            logged_values.read_bar_values_late(trainer, self._undo)
        super().setup(trainer)
        if process.current().spans_hosts:
            trainers.abandon_on_error(trainer, self._undo)
            mesh_seeds.share(trainer, self.replica.shared_seed, self._undo)
        if trainer.state.fn == "fit":
            self.replica.check_optimizers(self.optimizers)
            self.replica.prove_gradient_path()
            if self.world_size > 1:
                decisions.share(trainer, self._undo)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Generator[None, None, None]:
        """Layers made in `configure_model` start on the host too, where the user's seed applies."""
        with self.precision_plugin.tensor_init_context():
            yield

    def model_to_device(self) -> None:
        assert self.model is not None
        waiting, self._waiting = self._waiting, {}
        sync_norms = self._syncs_norms and self._trainer.state.fn == "fit"
        self.replica.adopt(self.model, waiting, self._undo, sync_norms=sync_norms)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers:
            self.replica.placement.lay_out_state(optimizer)

    def teardown(self) -> None:
        self._undo.close()
        if self._replica is not None and self.model is not None:
            self._replica.release(self.model)
        super().teardown()

    # The step

    def process_dataloader(self, dataloader: object) -> object:
        return loaders.for_this_rank(dataloader, training=self._trainer.training)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        placement = self.replica.placement
        # Run what logging left pending as a graph of its own. As part of the step, each variant would recompile it.
        self.replica.sync_if_recorded()
        if self._trainer.training and placement.place.spans_hosts:
            batch = super().batch_to_device(placement.send_own_rows(batch), device, dataloader_idx)
        else:
            if placement.place.spans_hosts:
                placement.check_same_rows(batch)
            batch = super().batch_to_device(batch, device, dataloader_idx)
            batch = placement.split_rows(batch, training=self._trainer.training)
        if placement.shard:
            self.replica.activations.note(batch, training=self._trainer.training)
        return batch

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._batch_index = batch_idx
        self._begin("train", batch_idx)
        self.replica.diagnostics.step_starts(batch)

    def on_validation_start(self) -> None:
        self._begin("validate", self._trainer.global_step)

    def on_train_end(self) -> None:
        self._begin("end", 0)
        self.replica.check_bounds()

    def on_validation_end(self) -> None:
        self.replica.check_bounds()

    def on_test_end(self) -> None:
        self.replica.check_bounds()

    def on_test_start(self) -> None:
        self._begin("test", 0)

    def on_predict_start(self) -> None:
        self._begin("predict", 0)

    def _begin(self, stage: str, index: int) -> None:
        # XLA's generator advances at every sync. Seeding it from the position instead makes the masks the same after
        # a resume, however often something else synced. One mesh draws one global mask, so its hosts share a seed.
        place = process.current()
        own = (self.replica.shared_seed, 0 if place.spans_hosts else place.rank)
        seed = mesh_seeds.seed_from(*own, stage, self._trainer.current_epoch, index)
        if place.spans_hosts:
            seeds.seed_host(seed)
        assert self.model is not None
        self.replica.begin(self.model, seed, stage)

    @contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        self._accumulating = True
        try:
            yield
        finally:
            self._accumulating = False

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """As Lightning's, but averages before `on_after_backward`, so that hooks and clipping see the mean."""
        module, precision = self.lightning_module, self.precision_plugin
        assert module is not None
        closure_loss = precision.pre_backward(closure_loss, module)
        with self.replica.explaining():
            precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        batch = f"epoch {self._trainer.current_epoch}, batch {self._batch_index}"
        self.replica.after_backward(module, batch, average=not self._accumulating)
        return precision.post_backward(closure_loss, module)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.replica.explaining():
            output = super().training_step(*args, **kwargs)
        if self.lightning_module is not None and not self.lightning_module.automatic_optimization:
            self.replica.end_step()
        return output

    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        fresh = len(optimizer.state)
        if self.world_size > 1:
            closure = decisions.with_shared_loss(optimizer, closure, self.replica.mean_loss)
        output = super().optimizer_step(optimizer, closure, model, **kwargs)
        if len(optimizer.state) != fresh:
            self.replica.placement.lay_out_state(optimizer)
        if self.lightning_module is not None and self.lightning_module.automatic_optimization:
            self.replica.end_step()
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._computed(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._computed(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        output = self._computed(super().predict_step(*args, **kwargs))
        self.replica.check_bounds()
        return self.to_host(output) if process.current().spans_hosts else output

    def _computed(self, output: Any) -> Any:
        self.replica.sync()
        return output

    # Between the ranks

    def _label(self, what: str) -> str:
        # The label has the stage and not the hook, because a progress bar makes rank 0 reduce in an earlier hook.
        stage = self._trainer.state.stage if self.lightning_module else None
        return f"{what} in the {stage.value} stage" if stage else what

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return super().broadcast(self.to_host(obj), src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.world_size == 1 or self._is_global(tensor):
            return tensor
        return values.reduce(self._label("sync_dist"), tensor, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """The ranks' tensors along a new first dimension. It has one entry where one mesh already spans all ranks."""
        tensor = tensor if sync_grads else tensor.detach()
        if self.world_size == 1 or self._is_global(tensor):
            return tensor.unsqueeze(0)
        return values.AllGather.apply(tensor, self._label("all_gather"))  # type: ignore[no-any-return,no-untyped-call]

    def _is_global(self, tensor: Tensor) -> bool:
        return process.current().spans_hosts and tensor.device.type == "xla"

    # Checkpoints

    def to_host(self, data: Any) -> Any:
        """`data` with whole CPU tensors in place of XLA ones. The hosts of one mesh must ask for it together."""
        return apply_to_collection(data, Tensor, lambda one: shards.whole(one) if one.is_xla else one.detach())

    def lightning_module_state_dict(self) -> dict[str, Any]:
        # A pending copy of a weight, as in weight averaging, must be computed before it is read. Otherwise it would
        # share the weight's memory, which the next step reuses.
        if self._replica is not None:
            self.replica.sync()
            self.replica.check_bounds()
        return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.replica.sync()
        if self.is_global_zero or process.current().spans_hosts:
            # A layer may be among the hyperparameters.
            checkpoint = apply_to_collection(checkpoint, torch.nn.Module, _copied_to_host)
            super().save_checkpoint(self.to_host(checkpoint), filepath, storage_options)


class RayFSDPXLAStrategy(SplitsModel, RayDDPXLAStrategy):
    """Fully sharded training by SPMD: parameters, gradients and optimizer state are split over the devices.

    The model is not wrapped, so its key names stay its own, and `save_checkpoint` writes whole ordinary files.
    """

    strategy_name = "ray_fsdp_xla"
    shards_parameters = True

    def __init__(self) -> None:
        super().__init__()
        self._large = False

    @cached_property
    def builder(self) -> ModelBuilder:
        return ModelBuilder(saves_memory=self.replica.placement.shard)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """True for a model that was never whole on the host. Such a model also stays on the devices after `fit`."""
        return self._large

    def connect(self, model: Any) -> None:
        super().connect(model)
        self._note_size()

    def _note_size(self) -> None:
        parameters = self.lightning_module.parameters() if self.lightning_module else ()
        elsewhere = self.builder.has_dropped or any(one.device.type in ("meta", "xla") for one in parameters)
        self._large = elsewhere and self.replica.placement.shard

    @contextmanager
    def model_sharded_context(self) -> Generator[None, None, None]:
        with self.builder.building():
            yield
        self._note_size()

    def setup(self, trainer: Trainer) -> None:
        assert self.lightning_module is not None
        self._waiting = self.builder.finish(self.lightning_module)
        super().setup(trainer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        split_state.load_weights(self.lightning_module, checkpoint["state_dict"], strict=strict)
        if self._large:
            self.replica.placement.lay_out(self.lightning_module.parameters())
            self.replica.sync()

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        split_state.load_optimizers(self.optimizers, checkpoint["optimizer_states"], shards.like)
        for optimizer in self.optimizers:
            self.replica.placement.lay_out_state(optimizer)

    def teardown(self) -> None:
        if not self._large:
            super().teardown()
            return
        self._undo.close()
        self.replica.sync()
        self.precision_plugin.teardown()
        self.checkpoint_io.teardown()
