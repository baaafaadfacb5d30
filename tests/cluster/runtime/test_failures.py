import pytest
from ray.exceptions import RayActorError
from torch.distributed import DistBackendError, DistNetworkError

from airflow_provider_rayxla.cluster.runtime.failures import is_peer_gone, root_cause
from airflow_provider_rayxla.errors import OutOfMemoryError, WorkerLostError


@pytest.mark.parametrize(
    ("report", "kind"),
    [
        ("1 worker(s) were killed due to the node running low on memory.", OutOfMemoryError),
        ("Some common causes include: (1) the process was killed by the OOM killer due to high memory usage", None),
    ],
)
def test_a_death_is_put_down_to_memory_only_when_ray_knows_that(report, kind):
    assert type(root_cause(RayActorError(error_msg=report))) is (kind or WorkerLostError)


def nccl(words):
    return DistBackendError(f"NCCL error in: ProcessGroupNCCL.cpp:3690, NCCL version 2.27.5\n{words}")


@pytest.mark.parametrize(
    ("error", "gone"),
    [
        (nccl("ncclSystemError: Last error:\nError while creating shared memory segment /dev/shm/nccl-x"), False),
        (nccl("ncclInvalidUsage: Last error:\nDuplicate GPU detected"), False),
        (nccl("ncclUnhandledCudaError: Last error:\nCuda failure 2 'out of memory'"), False),
        (nccl("ncclRemoteError: a remote process exited"), True),
        (nccl("ncclSystemError: Last error:\nsocketProgress: Connection closed by remote peer"), True),
        (DistBackendError("NCCL communicator was aborted on rank 1."), True),
        (DistNetworkError("Failed to recv, got 0 bytes."), True),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), True),
    ],
)
def test_only_the_loss_of_another_worker_is_a_reason_to_restart(error, gone):
    assert is_peer_gone(error) is gone
