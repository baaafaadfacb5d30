"""The cluster environment that tells Lightning each worker's rank."""

from lightning.pytorch.plugins.environments import LightningEnvironment

from airflow_provider_rayxla.distributed import process


class WorkerEnvironment(LightningEnvironment):
    """Ranks as Ray Train assigned them. XLA's own ordinals may be in another order."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return process.current().world_size

    def global_rank(self) -> int:
        return process.current().rank

    def local_rank(self) -> int:
        return process.current().group.workers[self.global_rank()].local_rank

    def node_rank(self) -> int:
        return process.current().group.workers[self.global_rank()].node_rank

    def teardown(self) -> None:
        """Lightning's own would unset `WORLD_SIZE`, which the worker still needs."""
