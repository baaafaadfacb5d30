"""A checkpoint's proof: a few inputs of its training, and what the model with its weights answers for them.

Both the recording and the replay run on the CPU, in float32 or float64, wherever the model otherwise is. So they cost
no compilation, and a device's rounding does not come into it.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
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
    # They are called before the model is, and what they do to it is taken back too.
    hooks: Sequence[Callable[[], object]] = ()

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
            # `set_float32_matmul_precision` lets some CPUs multiply in bfloat16.
            undo.enter_context(replaced(torch.backends.mkldnn.matmul, "fp32_precision", "ieee"))  # type: ignore[attr-defined]
            # Without this module nothing has been compiled, and importing it takes seconds.
            if "torch._dynamo" in sys.modules:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            if trainer := modules.trainer_of(self.model):
                undo.enter_context(replaced(trainer.state, "stage", RunningStage.PREDICTING))
                undo.enter_context(replaced(trainer.state, "fn", TrainerFn.PREDICTING))
            for hook in self.hooks:
                hook()
            if self.hooks:
                # What the hooks have made, such as a generator, gets its stand-in too.
                undo.enter_context(modules.on_host(self.model, Tensor.detach))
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

    def sum_of(self, names: Collection[str]) -> float:
        """A number that changes if other weights take the place of these."""
        found = (self.tensors[name] for name in names if name in self.tensors)
        return sum(float(tensor.detach().reshape(-1)[:256].double().abs().sum()) for tensor in found)


def record(host: HostModel, calls: Calls, saved: list[str], unstable: list[str] | None) -> Json:
    """A checkpoint's entry `KEY`. `saved` names the parameters that are in its `state_dict`."""
    tolerance = _TOLERANCE_IN_HALF_PRECISION if host.precision.endswith("16-true") else replay.ROUNDING
    proof = to_json(replay.record(partial(host.run, calls), tolerance, unstable))
    return {"calls": calls, "precision": host.precision, "saved": saved, "sum": host.sum_of(saved), "proof": proof}


def _has_own(model: Any, hook: str) -> bool:
    package = str(getattr(getattr(model, hook), "__module__", "")).partition(".")[0]
    return package not in ("lightning", "pytorch_lightning")


def _preparations(model: Any, before_setup: Json) -> Iterator[list[Callable[[], object]]]:
    """The ways in which the model may have been set up when it was recorded, the usual one first.

    It was then set up for `fit`, and may have had what it builds at the start of a validation and of a prediction.
    """
    set_ups: list[list[Callable[[], object]]] = [[]]
    if _has_own(model, "setup"):
        undo = [partial(setattr, model, name, value) for name, value in before_setup.items()]
        set_ups += [[*undo, partial(model.setup, "fit")], [*undo]]
    for set_up in set_ups:
        yield set_up
        for stage in ("predict", "validation"):
            names = (f"on_{stage}_start", f"on_{stage}_epoch_start")
            if hooks := [getattr(model, name) for name in names if _has_own(model, name)]:
                yield set_up + hooks


def verify(
    entry: Json,
    model: nn.Module,
    before_setup: Json,
    metadata: CheckpointMetadata,
    code: ArchivedCode | None = None,
    to_host: Callable[[Tensor], Any] = lambda tensor: tensor,
) -> None:
    """Raise `ChangedModelError` unless the model, which has the checkpoint's weights, answers as `entry` says.

    `before_setup` has the `modules.settings_of` the model before its `setup` was called.
    """
    tensors = {name: to_host(tensor) for name, tensor in modules.tensors_of(model).items()}
    host, proof, errors = HostModel(model, tensors, entry["precision"], code), from_json(Proof, entry["proof"]), []
    for hooks in _preparations(model, before_setup):
        try:
            run = partial(replace(host, hooks=hooks).run, entry["calls"])
            return replay.verify(proof, run, f"The model {metadata.model}", metadata.dependencies)
        except ChangedModelError as error:
            errors.append(error)
    # A model that loads other weights than its state_dict, such as their average, is meant to answer otherwise.
    if not _has_own(model, "on_load_checkpoint") or math.isclose(
        host.sum_of(entry["saved"]), entry["sum"], rel_tol=1e-6
    ):
        raise errors[0]
    return None
