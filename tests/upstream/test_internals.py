"""The private parts of Lightning and torch-xla that the strategies lean on are still there."""

import ast
import inspect
from importlib.util import find_spec
from pathlib import Path

import lightning
import torch

from airflow_provider_rayxla.upstream import pytorch
from airflow_provider_rayxla.upstream.lightning import trainers


def test_the_fit_loop_still_broadcasts_sigterm_through_the_method_that_is_replaced():
    loop = lightning.Trainer(accelerator="cpu", logger=False).fit_loop.epoch_loop

    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(type(loop).advance)


def test_synced_batch_norm_can_be_seen():
    synced = lightning.Trainer(accelerator="cpu", strategy="ddp", sync_batchnorm=True, logger=False)

    assert [trainers.take_batch_norm_sync(synced.strategy) for _ in range(2)] == [True, False]


def test_a_parameter_keeps_its_identity_hooks_and_attributes_when_its_content_is_replaced():
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.rate, view = 0.2, parameter[:1]
    parameter.register_hook(lambda gradient: gradient * 3)

    pytorch.replace_content(parameter, torch.zeros(2, dtype=torch.float64))
    parameter.sum().backward()

    assert (type(parameter), parameter.rate, parameter.dtype) == (torch.nn.Parameter, 0.2, torch.float64)
    assert (parameter.grad.tolist(), view.tolist()) == ([3, 3], [1])


def test_torch_xla_still_sets_up_replication_from_a_local_rank_and_size():
    source = Path(find_spec("torch_xla").origin).parent / "_internal" / "pjrt.py"
    functions = {node.name: node for node in ast.parse(source.read_text()).body if isinstance(node, ast.FunctionDef)}

    assert [arg.arg for arg in functions["initialize_multiprocess"].args.args] == ["local_rank", "local_world_size"]


def test_ray_still_has_its_wait_for_tpu_chips():
    from ray._private.accelerators.tpu import wait_for_tpu_vfio_ready

    inspect.signature(wait_for_tpu_vfio_ready).bind()
