"""The cluster environment that tells Lightning each worker's rank."""

from lightning.pytorch.plugins.environments import LightningEnvironment

from airflow_provider_rayxla.distributed import process, solo


class WorkerEnvironment(LightningEnvironment):
    """Ranks as Ray Train assigned them. XLA's own ordinals may be in another order.

    While a rank evaluates as the only process, it is rank 0 of 1.
    """

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return 1 if solo.is_alone() else process.current().world_size

    def global_rank(self) -> int:
        return solo.rank()

    def local_rank(self) -> int:
        return process.current().group.workers[process.current().rank].local_rank

    def node_rank(self) -> int:
        return process.current().group.workers[process.current().rank].node_rank

    def teardown(self) -> None:
        """Lightning's own would unset `WORLD_SIZE`, which the worker still needs."""
