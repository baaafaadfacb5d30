"""The exchanges that all strategies make between the hosts. They reach every rank, even within `solo.alone`."""

from typing import Any

from airflow_provider_rayxla.distributed import control, solo


class HostExchanges:
    """A mixin that comes before Lightning's strategy."""

    @property
    def is_global_zero(self) -> bool:
        return solo.is_rank_zero()

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        control.gather(f"waiting at {name or 'a barrier'}", None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if solo.has_own_batches() else control.broadcast("a broadcast", obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = control.gather("a joint decision", bool(decision))
        return sum(votes) == len(votes) if all else any(votes)
