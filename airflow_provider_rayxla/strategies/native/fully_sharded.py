"""A model under PyTorch's `fully_shard`: which layers are gathered together, and how the rest is handled."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from airflow_provider_rayxla.distributed import control, process, shards
from airflow_provider_rayxla.strategies import gradient_averaging
from airflow_provider_rayxla.upstream import pytorch

# How many parameters a layer needs to be gathered on its own: if it is a block in a stack, and otherwise.
_BLOCK, _LAYER = 10**6, 10**8
_STACKS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_SAME_LAYERS = "Under FSDP every rank must use the same layers in a step. Use strategy='ddp' for this model."


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def units(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that are gathered on their own, innermost first. None has a weight that is tied to one outside it."""
    everywhere, found = _uses(model), {}

    def visit(name: str, layer: nn.Module, least: int) -> int:
        """How many of its parameters are in no unit yet."""
        size = sum(parameter.numel() for parameter in layer.parameters(recurse=False))
        if isinstance(layer, nn.MultiheadAttention):
            # It reads the weights of a layer that it never calls.
            size = sum(parameter.numel() for parameter in layer.parameters())
        else:
            inner = _BLOCK if isinstance(layer, _STACKS) else _LAYER
            size += sum(visit(f"{name}.{key}", child, inner) for key, child in layer.named_children())
        called = type(layer).forward is not nn.Module.forward
        if layer is model or size < least or not called or any(everywhere[p] > n for p, n in _uses(layer).items()):
            return size
        found[name[1:]] = layer
        return 0

    visit("", model, 0)
    return found


class _Root(nn.Module):
    """FSDP's root, for the weights in no unit. The model cannot be the root, as a step may not call its `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()


def _in_step(name: str, *_: Any) -> None:
    control.agree("the layer that they run", name, _SAME_LAYERS)


@dataclass
class _Twin:
    """The split parameter that the optimizer holds. During a step, FSDP puts a gathered one in its place."""

    split: Tensor
    trained: bool


class FullySharded:
    """Splits `model` for good. `waiting` computes the parameters that are on the meta device."""

    def __init__(self, model: nn.Module, device: torch.device, waiting: dict[Tensor, Callable[[], Tensor]]) -> None:
        self.model, self.device, self._group = model, device, process.device_group()
        self._twins: dict[Tensor, _Twin] | None = None
        self._probe: str | None = None
        self._gathered_for_a_call = False
        before = dict(model.named_parameters())
        # FSDP refuses scalar parameters, so every worker keeps a copy of them.
        self._scalars: list[Any] = [parameter for parameter in before.values() if parameter.dim() == 0]
        for tensor in (*self._scalars, *model.buffers()):
            tensor.data = tensor.data.to(device)
        self._share([*self._scalars, *model.buffers()])
        options: Any = {
            "mesh": DeviceMesh.from_group(self._group, device.type),
            "ignored_params": {*self._scalars},
        }
        for name, unit in units(model).items():
            fully_shard(unit, reshard_after_forward=True, **options)
            unit.register_forward_pre_hook(partial(_in_step, name), prepend=True)
        self.root: Any = fully_shard(_Root(model), reshard_after_forward=False, **options)
        for name, new in model.named_parameters():
            old = before[name]
            if old in waiting:
                content = shards.like(new, waiting.pop(old)().to(new.dtype))
                torch.utils.swap_tensors(new, nn.Parameter(content, new.requires_grad))
            if new is not old:
                vars(new).update(vars(old))
                pytorch.replace_content(old, torch.empty(old.shape, dtype=old.dtype, device="meta"))

    def _share(self, tensors: list[Tensor]) -> None:
        if self._group.size() == 1:
            return
        for tensor in tensors:
            first = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(first.view(-1).view(torch.uint8), 0, group=self._group)
            tensor.data = first

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, as DDP does."""
        self._share(list(self.model.buffers()))

    def guard(self, undo: ExitStack) -> None:
        # Ranks with different gradients would add up those of unrelated layers.
        pytorch.before_reducing(lambda names: control.agree("the weights that they train", names, _SAME_LAYERS), undo)
        undo.enter_context(self.model.register_forward_pre_hook(self._before_a_call, prepend=True))
        undo.enter_context(self.model.register_forward_hook(self._after_a_call))

    def _before_a_call(self, *_: Any) -> None:
        """Outside a step too the model may be called, as by its summary or a callback that draws samples."""
        self._gathered_for_a_call = self._twins is None or self._is_split_now()
        if self._gathered_for_a_call:
            control.agree("calling the model outside a step", True, "Under FSDP, call it on all ranks.")
            self.gather_rest()

    def _after_a_call(self, *_: Any) -> None:
        if self._gathered_for_a_call:
            self.release_rest()

    def _is_split_now(self) -> bool:
        return self._probe is not None and shards.is_dtensor(self.model.get_parameter(self._probe))

    def run(self, step: Callable[[], Any]) -> Any:
        """Run `step` with the weights that are in no unit gathered."""
        self.mirror()
        split = dict(self.model.named_parameters()) if self._twins is None else {}

        def gathered() -> Any:
            if self._twins is None:
                whole = {name: one for name, one in self.model.named_parameters() if one is not split[name]}
                self._twins = {one: _Twin(split[name], one.requires_grad) for name, one in whole.items()}
                self._probe = next(iter(whole), None)
            output = step()
            self.mirror()
            return output

        return self.root(gathered)

    def mirror(self) -> None:
        """Copy a change of `requires_grad` from a gathered parameter to its split twin, or the other way."""
        for whole, twin in (self._twins or {}).items():
            if whole.requires_grad != twin.trained or twin.split.requires_grad != twin.trained:
                twin.trained = whole.requires_grad = twin.split.requires_grad = not twin.trained

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Put the split parameters into groups added during a step. The gathered ones never keep a gradient."""
        twins = self._twins or {}
        for group in optimizer.param_groups:
            group["params"][:] = [twins[one].split if one in twins else one for one in group["params"]]

    def release_rest(self) -> None:
        self.mirror()
        self.root.reshard()

    def gather_rest(self) -> None:
        """Gather the weights that are in no unit again, with their current values."""
        self.release_rest()
        self.run(lambda: None)

    def average_scalars(self) -> None:
        if not self._scalars:
            return
        for scalar in gradient_averaging.used_anywhere(self._scalars, "scalars"):
            assert scalar.grad is not None
            dist.all_reduce(scalar.grad, group=self._group)
            scalar.grad /= self._group.size()

    def clip_by_norm(self, optimizer: torch.optim.Optimizer, most: float) -> None:
        gradients: list[Any] = [
            p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        own = [one.to_local() if shards.is_dtensor(one) else one for one in gradients]
        square = torch.zeros((), device=self.device)
        for gradient, local in zip(gradients, own, strict=True):
            if shards.is_dtensor(gradient) or self._group.rank() == 0:
                square += torch.linalg.vector_norm(local).float().square()
        dist.all_reduce(square, group=self._group)
        factor = (most / (square.sqrt() + 1e-6)).clamp(max=1)
        for local in own:
            local.mul_(factor)
