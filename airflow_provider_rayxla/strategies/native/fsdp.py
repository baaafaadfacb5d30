"""`strategy="fsdp"` on the `cpu` and `gpu` devices."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from airflow_provider_rayxla.distributed import shards
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.strategies import split_state
from airflow_provider_rayxla.strategies.large_models import SplitsModel
from airflow_provider_rayxla.strategies.native.base import NativeStrategy
from airflow_provider_rayxla.strategies.native.fully_sharded import FullySharded
from airflow_provider_rayxla.upstream import pytorch
from airflow_provider_rayxla.upstream.lightning import loops, trainers

# The attribute that holds a model's `FullySharded`. The model stays split after `fit`, and another Trainer may get it.
_SPLIT = "_rayxla_split"
_M_MMAP_THRESHOLD = -3
_WAY_OUT = "Use strategy='ddp', or FSDP on an XLA device."
_NEED_WHOLE_WEIGHTS = (callbacks.StochasticWeightAveraging, callbacks.WeightAveraging, callbacks.ModelPruning)


def _check_model(trainer: Trainer, model: nn.Module) -> None:
    """Refuse what PyTorch's FSDP cannot train, or would train wrongly with no error."""
    reasons = {
        "These callbacks need whole weights": [
            type(one).__name__ for one in trainers.callbacks_of(trainer, *_NEED_WHOLE_WEIGHTS)
        ],
        "These layers have sparse gradients": [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad
        ],
        "These parameters have hooks, which would never run": [
            name for name, parameter in model.named_parameters() if parameter.dim() and pytorch.hooks_of(parameter)
        ],
    }
    for reason, names in reasons.items():
        if names:
            raise ConfigurationError(f"FSDP cannot train this model. {reason}: {name_some(names)}. {_WAY_OUT}")


def _check_optimizers(trainer: Trainer) -> None:
    if any(one.is_meta for each in trainer.optimizers for group in each.param_groups for one in group["params"]):
        raise ConfigurationError(
            "An optimizer has parameters that were collected before FSDP replaced them. "
            "Take them from the layers in configure_optimizers."
        )


def _explain(error: BaseException) -> None:
    if "DTensor" in str(error) or "its data is not allocated yet" in str(error):
        error.add_note(
            "Under FSDP, weights and gradients outside a step are DTensors. "
            f"Call .full_tensor() on all ranks to read one. {_WAY_OUT}"
        )
    if "storage that is not resizable" in str(error):
        error.add_note("FSDP frees the weights after a step. Give NumPy or a logger a .clone() of one.")


def _return_freed_memory() -> None:
    """Make glibc return large freed blocks to the system.

    By default it keeps those of up to 32 MB. It fails to reuse those of gathered layers, so they add up to the model.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def _state_like(parameter: Any, value: Tensor) -> Tensor:
    fitted = shards.like(parameter, value)
    if shards.is_dtensor(parameter) and not shards.is_dtensor(fitted) and fitted.dim():
        # This state has another shape than its parameter, as in Adafactor. PyTorch cannot mix DTensors and tensors.
        return DTensor.from_local(fitted, parameter.device_mesh)
    return fitted


class FSDP(SplitsModel, NativeStrategy):
    """Each worker holds a piece of every weight, of its gradient and of its optimizer's state."""

    shards_parameters = True
    restore_checkpoint_after_setup = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _return_freed_memory()

    @property
    def _split(self) -> FullySharded:
        return getattr(self.lightning_module, _SPLIT)  # type: ignore[no-any-return]

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Layers made in `configure_model` start on the host, where the user's seed applies."""
        with self.precision_plugin.tensor_init_context():
            yield

    def model_sharded_context(self) -> Any:
        return self.builder.building()

    def _place_model(self, trainer: Trainer) -> None:
        module, fits = self.lightning_module, trainer.state.fn == "fit"
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        waiting = self.builder.finish(module)
        if fits:
            trainers.apply_batch_norm_sync(self, module)
        self.precision_plugin.convert_module(module)
        if fits:
            _check_model(trainer, module)
        if not hasattr(module, _SPLIT):
            setattr(module, _SPLIT, FullySharded(module, self.root_device, waiting))
        module.to(self.root_device)
        if fits:
            self.setup_optimizers(trainer)
            _check_optimizers(trainer)
        self.setup_precision_plugin()
        self._split.guard(self._undo)
        trainers.after_toggling_optimizers(module, self._split.mirror, self._undo)
        trainers.replace_clipping_by_norm(self.precision_plugin, self._split.clip_by_norm)
        loops.evaluate_without_inference_mode(trainer)
        trainers.abandon_on_error(trainer, self._undo)

    def teardown(self) -> None:
        """Leave the shards on the device. NCCL could not gather them from the host, as a later checkpoint must."""
        self._undo.close()
        self.precision_plugin.teardown()
        self.checkpoint_io.teardown()

    def on_train_start(self) -> None:
        super().on_train_start()
        _check_model(self.lightning_module.trainer, self.lightning_module)

    def on_exception(self, exception: BaseException) -> None:
        _explain(exception)
        super().on_exception(exception)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._split.share_buffers()
        step = partial(super().training_step, *args, **kwargs)
        if self.lightning_module.automatic_optimization:
            return self._split.run(step)
        # Under manual optimization the backward passes and updates run within the step, where FSDP expects none.
        self._split.gather_rest()
        try:
            return step()
        finally:
            self._split.release_rest()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        module, precision, split = self.lightning_module, self.precision_plugin, self._split
        loss = precision.pre_backward(closure_loss, module)
        if not module.automatic_optimization:
            # FSDP learns of a backward pass from the root's output.
            loss = split.run(partial(Tensor.clone, loss))
        precision.backward(loss, module, optimizer, *args, **kwargs)
        split.average_scalars()
        for each in self.optimizers:
            split.adopt(each)
        loss = precision.post_backward(loss, module)
        if not module.automatic_optimization:
            split.gather_rest()
        return loss

    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        output = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self.lightning_module.automatic_optimization:
            self._split.release_rest()
        else:
            self._split.gather_rest()
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._split.run(partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._split.run(partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._split.run(partial(super().predict_step, *args, **kwargs))

    def _pass_starts(self) -> None:
        self._split.share_buffers()

    def _pass_ends(self) -> None:
        self._split.release_rest()

    on_validation_start = on_test_start = on_predict_start = _pass_starts
    on_validation_end = on_test_end = on_predict_end = on_train_end = _pass_ends

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        split_state.load_weights(self.lightning_module, checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        split_state.load_optimizers(self.optimizers, checkpoint["optimizer_states"], _state_like)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Gather the weights, so that a checkpoint which the user saves is an ordinary file."""
        whole = apply_to_collection(checkpoint, torch.Tensor, shards.on_first_worker)
        super().save_checkpoint(whole, filepath, storage_options)
