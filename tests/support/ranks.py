"""Groups of plain processes that are set up as Ray Train's workers are, and run many scenarios for one start-up.

A scenario is a function of a module under `tests`. `group.run(function, *args)` calls it on every rank.
"""

import multiprocessing.connection
import os
import signal
import sys
import traceback
import uuid
from pathlib import Path
from unittest import mock

import pytest

from airflow_provider_rayxla.devices.base import Group, Worker
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.upstream.lightning import old_imports

USER_CODE = Path(__file__).parent.parent / "user_code"
SHAPES = {
    "ddp-2-workers": ("ddp", "xla-cpu", 2, 1),
    "fsdp-4-devices": ("fsdp", "xla-cpu", 1, 4),
    "ddp-1-worker": ("ddp", "xla-cpu", 1, 1),
    "ddp-4-devices": ("ddp", "xla-cpu", 1, 4),
    "ddp-2-workers-of-2": ("ddp", "xla-cpu", 2, 2),
    "fsdp-2-workers-of-2": ("fsdp", "xla-cpu", 2, 2),
    "cpu-2-workers": ("ddp", "cpu", 2, 1),
    "cpu-fsdp-2-workers": ("fsdp", "cpu", 2, 1),
    "cpu-1-worker": ("ddp", "cpu", 1, 1),
    # A process of its own, since importing PyTorch's samples locks flags that a Trainer sets.
    "for-samples": ("ddp", "xla-cpu", 1, 1, (("FOR_SAMPLES", "1"),)),
    # The default group refuses tensors on the host, as NCCL does.
    "nccl-like-2-workers": ("ddp", "cpu", 2, 1, (("LIKE_NCCL", "1"),)),
    "nccl-like-fsdp-2-workers": ("fsdp", "cpu", 2, 1, (("LIKE_NCCL", "1"),)),
    "gpu-1-worker": ("ddp", "gpu", 1, 1),
    "gpu-2-workers": ("ddp", "gpu", 2, 1),
    "gpu-fsdp-1-worker": ("fsdp", "gpu", 1, 1),
    "gpu-fsdp-2-workers": ("fsdp", "gpu", 2, 1),
    # Each worker has a node's folders to itself.
    "cpu-2-nodes": ("ddp", "cpu", 2, 1, (("A_NODE_EACH", "1"),)),
}
ON_GPU = [pytest.param(shape, marks=pytest.mark.gpu) for shape in SHAPES if shape.startswith("gpu")]
# Imported once, by the process that all ranks are forked from. None of these imports torch-xla, which must wait for
# a rank's variables.
PRELOADED = ["lightning", "torch._dynamo"]
# For models this small, XLA's optimizer takes a third of the time and gains none. The tests' cluster has the same
# setting, since its results are compared with the ranks' bit for bit.
QUICK_COMPILER = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


class RankError(Exception):
    def __init__(self, errors):
        super().__init__("\n".join(f"rank {rank}: {error['traceback']}" for rank, error in errors.items()))
        self.errors = errors


def _start_like_nccl():
    """Only DDP and FSDP get a group that takes their tensors. On a GPU those would not be on the host."""
    import torch.distributed as dist
    from lightning.pytorch.strategies import ddp

    with mock.patch.object(process.current().device, "process_group", "cuda:gloo"):
        process.start()
    for_the_model = dist.new_group(backend="gloo")
    process.device_group = lambda: for_the_model
    # Outside `fit`, Lightning shares the weights itself.
    for_weights = mock.patch("torch.distributed.distributed_c10d._get_default_group", lambda: for_the_model)
    ddp._sync_module_states = for_weights(ddp._sync_module_states)


def _serve(pipe, device, rank, world, devices, environment, run_id):
    import torch
    from ray import cloudpickle

    assert "torch_xla" not in sys.modules
    # The other lane's tests have time limits to meet.
    os.nice(10)
    os.environ.update(QUICK_COMPILER | environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    sys.path.insert(0, str(USER_CODE))
    workers = tuple(Worker(index, local_rank=index, accelerator_ids={"GPU": [str(index)]}) for index in range(world))
    if environment.get("A_NODE_EACH"):
        workers = tuple(Worker(index, node_rank=index) for index in range(world))
        os.environ["RAYXLA_CACHE_DIR"] += f"/node-{rank}"
    process.assign(device, Group(workers, devices_per_worker=devices, run_id=run_id), rank)
    if device == "gpu":
        import ray.train.torch

        # Ray Train's worker knows the device, and there is none here.
        ray.train.torch.get_device = lambda: torch.device("cuda", rank)
    if environment.get("LIKE_NCCL"):
        _start_like_nccl()
    process.start()
    old_imports.redirect()
    while True:
        function, args, kwargs = cloudpickle.loads(pipe.recv_bytes())
        try:
            reply = True, function(*args, **kwargs)
        except BaseException as error:
            reply = False, {"type": type(error).__name__, "text": str(error), "traceback": traceback.format_exc()}
        pipe.send_bytes(cloudpickle.dumps(reply))


def set_variable(name, value):
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class Ranks:
    def __init__(self, device="xla-cpu", world=1, devices=1, environment=None):
        self.settings = device, world, devices, dict(environment or {})
        self.world = world
        self.members = []

    def start(self):
        device, world, devices, environment = self.settings
        context, run_id = multiprocessing.get_context("forkserver"), uuid.uuid4().hex
        context.set_forkserver_preload(PRELOADED)
        for rank in range(world):
            ours, theirs = context.Pipe()
            member = context.Process(target=_serve, args=(theirs, device, rank, world, devices, environment, run_id))
            member.start()
            theirs.close()
            self.members.append((member, ours))

    def stop(self):
        for member, _ in self.members:
            if member.is_alive():
                os.kill(member.pid, signal.SIGKILL)
            member.join()
        self.members = []

    def run(self, function, *args, **kwargs):
        """Every rank's result. If ranks fail and others are left waiting for them, the group is replaced."""
        from ray import cloudpickle

        if not self.members:
            self.start()
        for _, pipe in self.members:
            pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self.members)}
        results, errors = {}, {}
        while waiting and (ready := multiprocessing.connection.wait(waiting, 10 if errors else 300)):
            for pipe in ready:
                try:
                    succeeded, value = cloudpickle.loads(pipe.recv_bytes())
                except EOFError:
                    succeeded, value = False, {"type": "died", "text": "", "traceback": "the process died"}
                (results if succeeded else errors)[waiting.pop(pipe)] = value
        if waiting or any(error["type"] == "died" for error in errors.values()):
            self.stop()
        if errors:
            raise RankError(errors)
        assert not waiting, f"ranks {sorted(waiting.values())} hang"
        return [results[rank] for rank in range(self.world)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
