"""What PyTorch's FSDP cannot train, or would train wrongly with no error."""

from lightning.pytorch import Trainer, callbacks
from torch import nn

from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.upstream import pytorch

_WAY_OUT = "Use strategy='ddp', or FSDP on an XLA device."
_NEED_WHOLE_WEIGHTS = (callbacks.StochasticWeightAveraging, callbacks.WeightAveraging, callbacks.ModelPruning)


def check_model(trainer: Trainer, model: nn.Module) -> None:
    reasons = {
        "These callbacks need whole weights": [
            type(one).__name__ for one in vars(trainer)["callbacks"] if isinstance(one, _NEED_WHOLE_WEIGHTS)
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


def check_optimizers(trainer: Trainer) -> None:
    if any(one.is_meta for each in trainer.optimizers for group in each.param_groups for one in group["params"]):
        raise ConfigurationError(
            "An optimizer has parameters that were collected before FSDP replaced them. "
            "Take them from the layers in configure_optimizers."
        )


def explain(error: BaseException) -> None:
    if "DTensor" in str(error) or "its data is not allocated yet" in str(error):
        error.add_note(
            "Under FSDP, weights and gradients outside a step are DTensors. "
            f"Call .full_tensor() on all ranks to read one. {_WAY_OUT}"
        )
    if "storage that is not resizable" in str(error):
        error.add_note("FSDP frees the weights after a step. Give NumPy or a logger a .clone() of one.")
