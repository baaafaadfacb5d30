"""A checkpoint's proof: a few inputs of its training, and what the model with its weights answers for them.

Both the recording and the replay run on the CPU, in float32 or float64, wherever the model otherwise is. So they cost
no compilation, and a device's rounding does not come into it.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from airflow_provider_rayxla.checkpoints.pickled_objects import unpickle
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json, from_json, to_json
from airflow_provider_rayxla.protocol.errors import ChangedModelError
from airflow_provider_rayxla.protocol.proof import Proof
from airflow_provider_rayxla.upstream import modules
from airflow_provider_rayxla.upstream.patching import replaced
from airflow_provider_rayxla.usercode import replay
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode

KEY = "rayxla_proof"
# The name of the call that is not a layer's.
PREDICT_STEP = "predict_step()"
# A buffer that is not saved is rounded in such a training, and not when it is built again.
_TOLERANCE_IN_HALF_PRECISION = 3e-2
_HALF = (torch.float16, torch.bfloat16)

# The pickled positional and keyword arguments of each call, by the layer's path or by `PREDICT_STEP`.
Calls = dict[str, Tensor]


@dataclass(frozen=True)
class HostModel:
    """A model with a CPU tensor for each name of `modules.tensors_of`. `precision` is that of its training."""

    model: Any
    tensors: Mapping[str, Tensor]
    precision: str
    code: ArchivedCode | None = None

    def _widened(self, tensor: Tensor) -> Tensor:
        if self.precision.startswith("64") and tensor.is_floating_point():
            return tensor.double()
        return tensor.float() if tensor.dtype in _HALF and self.precision.endswith("16-true") else tensor

    @contextmanager
    def _entered(self) -> Iterator[None]:
        by_id = {id(own): self.tensors[name] for name, own in modules.tensors_of(self.model).items()}
        with ExitStack() as undo:
            undo.enter_context(modules.on_host(self.model, lambda own: self._widened(by_id.get(id(own), own).detach())))
            undo.enter_context(torch.no_grad())
            if (matmul := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
            # Without this module nothing has been compiled, and importing it takes seconds.
            if "torch._dynamo" in sys.modules:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            if trainer := modules.trainer_of(self.model):
                undo.enter_context(replaced(trainer.state, "stage", RunningStage.PREDICTING))
            yield

    def run(self, calls: Calls) -> Json:
        outputs = {}
        with self._entered():
            for name, data in calls.items():
                args, kwargs = apply_to_collection(unpickle(data, self.code), Tensor, self._widened, allow_frozen=True)
                if name == PREDICT_STEP:
                    takes_index = is_param_in_hook_signature(self.model.predict_step, "batch_idx", min_args=2)
                    outputs["predict_step"] = self.model.predict_step(*args, *([0] if takes_index else []))
                else:
                    outputs[name or "forward"] = self.model.get_submodule(name)(*args, **kwargs)
        return outputs

    def sum_of_weights(self) -> float:
        names = (name for name, _ in self.model.named_parameters())
        return sum(float(self.tensors[name].detach().reshape(-1)[:256].abs().sum()) for name in names)


def record(host: HostModel, calls: Calls, unstable: list[str] | None) -> Json:
    """A checkpoint's entry `KEY`."""
    tolerance = _TOLERANCE_IN_HALF_PRECISION if host.precision.endswith("16-true") else replay.ROUNDING
    proof = replay.record(partial(host.run, calls), tolerance, unstable)
    return {"calls": calls, "precision": host.precision, "weights": host.sum_of_weights(), "proof": to_json(proof)}


def verify(
    entry: Json,
    model: nn.Module,
    metadata: CheckpointMetadata,
    code: ArchivedCode | None = None,
    to_host: Callable[[Tensor], Any] = lambda tensor: tensor,
) -> None:
    """Raise `ChangedModelError` unless the model, which has the checkpoint's weights, answers as `entry` says."""
    tensors = {name: to_host(tensor) for name, tensor in modules.tensors_of(model).items()}
    host = HostModel(model, tensors, entry["precision"], code)
    proof, run = from_json(Proof, entry["proof"]), partial(host.run, entry["calls"])
    try:
        replay.verify(proof, run, f"The model {metadata.model}", metadata.dependencies)
    except ChangedModelError:
        # A model that loads other weights than its state_dict, such as their average, is meant to answer otherwise.
        has_own_hook = "lightning" not in model.on_load_checkpoint.__module__
        if not has_own_hook or abs(host.sum_of_weights() - entry["weights"]) <= 1e-6 * entry["weights"]:
            raise
