"""Exchanges between the ranks' hosts, over gloo and in Ray's rank order.

Every exchange carries a label. Ranks that have fallen out of step send different labels and get an error,
where bare collectives would hang or mix unrelated values. No exchange waits for the device.
"""

import pickle
import zlib
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.errors import ReplicaError, name_some

T = TypeVar("T")

# The first all-gather has each message's length and this many of its bytes. Only longer messages need a second one.
_INLINE = 504


@cache
def group() -> Any:
    if dist.get_backend() == "gloo":
        return dist.group.WORLD
    return dist.new_group(backend="gloo", timeout=process.COLLECTIVE_TIMEOUT)


def _gather_bytes(data: bytes, width: int) -> list[bytes]:
    own = torch.frombuffer(bytearray(data.ljust(width, b"\0")), dtype=torch.uint8)
    rows = [torch.empty_like(own) for _ in range(process.current().world_size)]
    dist.all_gather(rows, own, group=group())
    return [row.numpy().tobytes() for row in rows]


def gather(label: str, value: T) -> list[T]:
    """Every rank's value. Tensors in it must be on the host."""
    if process.current().world_size == 1:
        return [value]
    process.exchanges_entered += 1
    data = pickle.dumps((label, value))
    first = _gather_bytes(len(data).to_bytes(8, "little") + data[:_INLINE], 8 + _INLINE)
    messages = [row[8:] for row in first]
    longest = max(int.from_bytes(row[:8], "little") for row in first)
    if longest > _INLINE:
        messages = _gather_bytes(data, longest)
    labels, values = zip(*map(pickle.loads, messages), strict=True)
    if len(set(labels)) > 1:
        raise ReplicaError(
            f"The workers are out of step: {describe(labels)}. Give every rank equally many batches, and let all "
            "ranks take the same branches around backward passes, sync_dist and all_gather."
        )
    return list(values)


def describe(values: Any) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(str(value), []).append(rank)
    return "; ".join(f"rank {name_some(members)}: {text}" for text, members in ranks.items())


def broadcast(label: str, value: T, source: int = 0) -> T:
    return gather(label, value if process.current().rank == source else None)[source]  # type: ignore[return-value]


def agree(label: str, value: object, advice: str) -> None:
    """Raise unless every rank has the same value."""
    values = gather(label, value)
    if any(other != values[0] for other in values):
        raise ReplicaError(f"The workers differ in {label}: {describe(values)}. {advice}")


def _raw(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def from_rank_zero(label: str, tensors: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """Rank 0's version of each host tensor, or None where every rank has it already.

    Nothing is written in place, because a tensor may be a view of memory that other processes share.
    """
    facts = gather(label, [(tuple(t.shape), str(t.dtype), zlib.crc32(_raw(t).numpy().data)) for t in tensors])
    if any([fact[:2] for fact in other] != [fact[:2] for fact in facts[0]] for other in facts):
        raise ReplicaError(f"The workers built different models: the shapes of their {label} differ.")
    received: list[torch.Tensor | None] = []
    for index, tensor in enumerate(tensors):
        if all(other[index] == facts[0][index] for other in facts):
            received.append(None)
            continue
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(_raw(copy), src=0, group=group())
        received.append(copy)
    return received


def sum_in_place(tensor: torch.Tensor) -> None:
    """Sum a large host tensor over the ranks. A labelled exchange must come just before, to show they are in step."""
    dist.all_reduce(tensor, group=group())
