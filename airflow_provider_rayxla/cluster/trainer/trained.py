"""A checkpoint's model on a worker: built as it was for its training, and checked against what that recorded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from airflow_provider_rayxla.checkpoints import proofs
from airflow_provider_rayxla.checkpoints.reading import OPTIMIZERS, WEIGHTS, read_checkpoint
from airflow_provider_rayxla.checkpoints.restoring import SafeCheckpointIO, local_copy
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.cluster.trainer.workspace import command_line, workspace
from airflow_provider_rayxla.distributed import process, shards
from airflow_provider_rayxla.models import script_data
from airflow_provider_rayxla.models.user_predictor import UserPredictor
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.upstream import modules
from airflow_provider_rayxla.usercode import building, scripts

T = TypeVar("T")


def with_model(payload: Payload[Any], use: Callable[[scripts.Fit], T], dataset: Dataset | None = None) -> T:
    """Call `use` with the model, which has no weights loaded yet, and with the data that a script gave to `fit`.

    A script is given `dataset`, but with the training split that it was trained on, since it may build the model from
    those rows.
    """
    metadata, spec, storage = payload.metadata, payload.spec.model, Storage()
    lightning.seed_everything(metadata.seed, workers=True, verbose=False)
    if not spec.script:
        # Only a script brings a Trainer. Evaluation and prediction build their own.
        return use(
            scripts.Fit(cast(lightning.Trainer, None), builders.build_model(spec, payload.objects, payload.code))
        )
    training = Dataset.open(storage, metadata.dataset_uri) if metadata.dataset_uri else None
    builders.quieten()

    def unwrapped(call: scripts.Fit) -> T:
        call.model = builders.for_device(call.model)
        if not payload.spec.allow_changed_model:
            _check_data(payload, call)
        return use(call)

    with workspace(storage, metadata.code_uri, payload.job_id, metadata.code_uri):
        return scripts.until_fit(
            command_line(spec.script, payload.objects, dataset or training, training),
            unwrapped,
            payload.code,
            seed=metadata.seed,
        )


@contextmanager
def with_own_code(payload: Payload[Any]) -> Iterator[None]:
    """Within the block, relative paths and imports by name find the files of a model whose code is not the job's."""
    with ExitStack() as stack:
        if code := payload.code:
            stack.enter_context(workspace(Storage(), payload.spec.other_code_uri, payload.job_id, "other code"))
            stack.enter_context(code.shadowing_host())
        building.import_all(payload.metadata.imports, code)
        yield


def _check_data(payload: Payload[Any], call: scripts.Fit) -> None:
    path = local_copy(payload.checkpoint, payload.job_id)
    content = read_checkpoint(path, payload.checkpoint.uri, lazy=(OPTIMIZERS, WEIGHTS))
    if entry := content.get(script_data.KEY):
        # The workers of a node would all download to the same place.
        downloads = payload.spec.kind == "evaluate" and process.current().world_size == 1
        script_data.check(entry, call, payload.metadata.model, in_job=True, downloads=downloads)


class Verifying(Callback):
    """Replays the checkpoint's proof once the model has its weights, and before the model's own hooks run."""

    def __init__(self, payload: Payload[Any]) -> None:
        self.metadata, self.is_wanted = payload.metadata, not payload.spec.allow_changed_model
        self.reader = SafeCheckpointIO(payload.spec.checkpoint_uri, own_code=True, code=payload.code)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._before_setup = modules.settings_of(module)

    def _verify(self, trainer: Trainer, module: LightningModule) -> None:
        if self.is_wanted and self.reader.proof:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                proofs.verify(
                    self.reader.proof, module, self._before_setup, self.metadata, self.reader.code, to_host=shards.whole
                )

    on_validation_start = on_test_start = on_predict_start = _verify  # type: ignore[assignment]


def build_predictor(payload: Payload[Any]) -> UserPredictor:
    builders.quieten()
    accelerator = "cuda" if process.current().device.process_group == "nccl" else "cpu"
    predictor = UserPredictor(payload.checkpoint, payload.spec.predictor, payload.code, accelerator)
    if not payload.spec.allow_changed_model:
        predictor.verify()
    return predictor
