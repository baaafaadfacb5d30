"""Writing this worker's share of a checkpoint to its disk, from where it is uploaded while training continues.

`torch.distributed.checkpoint` divides the tensors among the ranks and checks that the pieces cover them. We write the
files as raw bytes, because reading its own format would mean unpickling.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from airflow_provider_rayxla.checkpoints.reading import tagged
from airflow_provider_rayxla.checkpoints.shard_reading import mapped
from airflow_provider_rayxla.checkpoints.snapshots import snapshot
from airflow_provider_rayxla.distributed import control, process, shards
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import StoreError

# A replicated tensor below this size stays in the main file. Otherwise every worker would have to download every shard
# to get a few numbers.
_SMALL_BYTES = 1 << 20
_ALIGNMENT = 64
_OPTIMIZERS = "checkpoint['optimizer_states']"


class _Planner(dcp.DefaultSavePlanner):
    """Plans for both PyTorch's and torch-xla's sharded tensors. Each library's own planner knows only its own kind."""

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, tensor in self.state_dict.items():
            for starts, sizes in shards.regions(tensor):
                chunk = ChunkStorageMetadata(torch.Size(starts), torch.Size(sizes))
                data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
                items.append(WriteItem(MetadataIndex(key, starts), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)


class Staged(dcp.StorageWriter):
    """This worker's shard files, in a temporary folder. All ranks must create it together.

    `rest` is the checkpoint without the tensors that went into shards. It is complete only on rank 0.
    """

    def __init__(self, content: Json, parameters: list[str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rayxla-")
        self._parameters = {f"checkpoint['state_dict'][{name!r}]": name for name in parameters}
        self._tensors: Json = {}
        self._described: dict[str, Json] = {}
        self._own: list[tuple[str, torch.dtype, Any]] = []
        self.rest = snapshot(content, self._set_aside)
        control.agree(
            "the tensors that they save", len(self._tensors), "Let on_save_checkpoint act alike on all ranks."
        )
        planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            dcp.save(self._tensors, storage_writer=self, planner=planner, process_group=control.group())
        except dcp.CheckpointException as error:
            rank, (cause, _) = next(iter(error.failures.items()))
            raise StoreError(f"Rank {rank} cannot put its shards in its temporary folder: {cause}") from None
        finally:
            self._tensors = {}

    def _set_aside(self, tensor: torch.Tensor, path: str) -> Any:
        same_everywhere = (path in self._parameters or path.startswith(_OPTIMIZERS)) and tensor.layout is torch.strided
        if not (shards.is_split(tensor) or (same_everywhere and tensor.nbytes >= _SMALL_BYTES)):
            return shards.on_first_worker(tensor)
        self._tensors[path] = tensor
        self._described[path] = {"shape": tuple(tensor.shape), "dtype": tensor.dtype, "chunks": []}
        return tagged("shards", self._described[path])

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        results, pieces = [], {}
        for item in plan.items:
            assert item.tensor_data is not None
            key, chunk = item.index.fqn, item.tensor_data.chunk
            if key not in pieces:
                pieces = {key: shards.pieces(self._tensors[key])}
            region = tuple(chunk.offsets), tuple(chunk.sizes)
            piece = pieces[key][region]
            # The optimizer's state has files of its own, so that evaluation and warm starts need not download it.
            name = f"{process.current().rank:05d}-{'optimizer' if key.startswith(_OPTIMIZERS) else 'model'}.bin"
            with Path(self._folder.name, name).open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                where = name, file.tell(), *region
                file.write(piece.contiguous().view(-1).view(torch.uint8).numpy().data)
            self._own.append((key, piece.dtype, where))
            results.append(WriteResult(item.index, piece.nbytes, where))
        written: torch.futures.Future[Any] = torch.futures.Future()
        written.set_result(results)
        return written

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        for result in (result for of_rank in results for result in of_rank):
            self._described[result.index.fqn]["chunks"].append(result.storage_data)

    def files(self) -> list[Path]:
        return sorted(Path(self._folder.name).iterdir())

    def not_finite(self) -> str | None:
        """The first parameter of which this worker has saved a piece that is not finite."""
        for key, dtype, (name, position, _, sizes) in self._own:
            if (
                key in self._parameters
                and not mapped(Path(self._folder.name, name), position, sizes, dtype).isfinite().all()
            ):
                return self._parameters[key]
        return None

    def remove(self) -> None:
        self._folder.cleanup()

    def _unchanged(self, given: Any = None, *args: Any, **kwargs: Any) -> Any:
        return given

    reset = set_up_storage_writer = prepare_local_plan = prepare_global_plan = validate_checkpoint_id = _unchanged  # type: ignore[assignment]
