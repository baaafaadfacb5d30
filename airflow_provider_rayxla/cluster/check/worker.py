"""A small model, trained by all workers together and by one plain process. The weights must come out the same."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.trainer.builders import build_trainer
from airflow_provider_rayxla.protocol.check import CheckResult
from airflow_provider_rayxla.protocol.errors import ReplicaError
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.xla import control, process

_STEPS = 10
_WIDTH = 256
_TOLERANCE = 1e-4


class _Model(LightningModule):
    """It has no matrix product, which accelerators round to bf16 by default. Any real difference is then a fault."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, _WIDTH))
        self.result: Tensor | None = None

    def training_step(self, batch: Tensor) -> Tensor:
        return ((batch * self.weight).tanh() - batch.sign()).square().mean(0).sum()

    def on_train_end(self) -> None:
        weight = self.trainer.strategy.lightning_module_state_dict().get("weight")
        self.result = None if weight is None else weight.cpu()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def _reference(batches: Tensor) -> Tensor:
    model = _Model()
    optimizer = model.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()
    return model.weight.detach()


def work(link: Link, shape: Shape) -> CheckResult:
    place = process.current()
    own = 16 * place.group.devices_per_worker
    batches = torch.randn(_STEPS, own * place.world_size, _WIDTH, generator=torch.Generator().manual_seed(0))
    model = _Model()
    trainer = build_trainer({"max_epochs": 1, "enable_model_summary": False}, shape.strategy, [])
    link.update(phase="training")
    trainer.fit(model, iter(batches[:, place.rank * own : (place.rank + 1) * own].contiguous()))
    # Under PyTorch's FSDP only rank 0 gets the whole weights.
    found = None if model.result is None else (model.result - _reference(batches)).abs().max().item()
    differences = [value for value in control.gather("comparing weights", found) if value is not None]
    if not all(difference <= _TOLERANCE for difference in differences):
        raise ReplicaError(f"The weights differ from a single process's: {control.describe(differences)}.")
    return CheckResult(_STEPS, max(differences), place.gradient_path.value)
