"""Private names of Ray."""

from typing import Any

from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

# One serves Ray Data, which the feed does not use. The other frees the workers' resources if the controller dies,
# which here ends the job and so frees them anyway. The preemption watcher stays, because Ray uses it to tell a
# preempted node from a failure.
_UNUSED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")


class TrainerWithoutHelpers(DataParallelTrainer):
    """Ray Train's trainer without two helper actors, each of which is a process to start. No setting leaves them out.

    If Ray renames the two callbacks, the helpers start again and nothing else changes.
    """

    def _create_default_callbacks(self) -> list[Any]:
        return [hook for hook in super()._create_default_callbacks() if type(hook).__name__ not in _UNUSED_CALLBACKS]


def wait_for_tpu_chips() -> None:
    """After a restart, the kernel frees the chips later than Ray does. Ray's own TPU backend waits in the same way."""
    from ray._private.accelerators.tpu import wait_for_tpu_vfio_ready

    wait_for_tpu_vfio_ready()
