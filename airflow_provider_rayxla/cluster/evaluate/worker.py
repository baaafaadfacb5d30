"""What each evaluation worker does."""

import gc
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader

from airflow_provider_rayxla.checkpoints.checkpoint import plain_metrics
from airflow_provider_rayxla.checkpoints.pickled_objects import set_apart
from airflow_provider_rayxla.checkpoints.restoring import local_copy
from airflow_provider_rayxla.checkpoints.snapshots import snapshot
from airflow_provider_rayxla.cluster.evaluate import user_predictor
from airflow_provider_rayxla.cluster.evaluate.resampling import Resampling
from airflow_provider_rayxla.cluster.evaluate.subsets import Subset
from airflow_provider_rayxla.cluster.feed.loaders import EvaluationFeed
from airflow_provider_rayxla.cluster.runtime.failures import is_peer_gone
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.cpus import collate_processes
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.cluster.trainer.scoring import ScoringRecorder
from airflow_provider_rayxla.cluster.trainer.trained import Verifying, with_model, with_own_code
from airflow_provider_rayxla.cluster.trainer.workspace import workspace
from airflow_provider_rayxla.distributed import process, solo
from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, OutOfMemoryError
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, Scored, ScoredModel
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.batch_checks import check_tensors
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.upstream.lightning import evaluation_loop, logged_values, user_objects
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.archived_code import archived_code
from airflow_provider_rayxla.usercode.batching import Batching, make_collate
from airflow_provider_rayxla.usercode.scripts import Fit

# The words with which PyTorch's allocators and XLA report that memory ran out.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|RESOURCE_EXHAUSTED", re.IGNORECASE)


class _Progress(Callback):
    def __init__(self, link: Link) -> None:
        self.link, self._done, self._reported_at = link, 0, 0.0

    def _batch_end(self, trainer: Trainer, *args: Any) -> None:
        self._done += process.current().world_size if solo.has_own_batches() else 1
        self.link.tick()
        if time.monotonic() - self._reported_at > 2:
            self._reported_at = time.monotonic()
            total = sum(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)
            known = int(total) if total < 1e18 else None
            self.link.update(phase="evaluating", done=min(self._done, known or self._done), total=known, unit="batches")

    on_test_batch_end = on_validation_batch_end = _batch_end  # type: ignore[assignment]


class _Loaders(LightningDataModule):
    def __init__(self, loaders: Any) -> None:
        super().__init__()
        self.loaders = loaders

    def val_dataloader(self) -> Any:
        return self.loaders


def _resized(loader: Any, batch_size: int) -> Any:
    """A plain `DataLoader` with another batch size. Any other loader makes its own batches, and stays as it is."""
    if type(loader) is not DataLoader or loader.batch_size is None:
        return loader
    kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    sampler = None if has_iterable_dataset(loader) else loader.sampler
    return DataLoader(loader.dataset, batch_size, sampler=sampler, **{name: getattr(loader, name) for name in kept})


def _redirect(owner: LightningDataModule | LightningModule, spec: ScoredModel, hook: str) -> None:
    """Make `owner`, a DataModule or the model, serve the split through `hook`."""
    split = spec.asked.split
    if not is_overridden(f"{split}_dataloader", owner):
        raise ConfigurationError(f"{type(owner).__name__} has no {split}_dataloader, which split={split!r} needs.")
    original = getattr(owner, f"{split}_dataloader")

    def loader() -> Any:
        made = original()
        # A loader that shuffles or augments must give every model the same batches, whatever its seed was.
        seed_everything(0, workers=True, verbose=False)
        return apply_to_collection(made, DataLoader, _resized, spec.global_batch_size) if spec.resizes else made

    user_objects.replace_loader(owner, hook, loader, "test" if split == "test" else "validate")


def _uses_test_step(model: LightningModule) -> bool:
    if not is_overridden("test_step", model) and not is_overridden("validation_step", model):
        raise ConfigurationError(f"{type(model).__name__} has neither test_step nor validation_step.")
    return is_overridden("test_step", model)


def _data_of_script(call: Fit, split: str, script: list[str]) -> LightningDataModule | None:
    if call.datamodule is not None or call.train_dataloaders is None:
        return call.datamodule  # type: ignore[no-any-return]
    if split == "val" and call.val_dataloaders is not None:
        return _Loaders(call.val_dataloaders)
    if not is_overridden(f"{split}_dataloader", call.model):
        way_out = "Evaluate split='val', or give" if call.val_dataloaders is not None else "Give"
        raise ConfigurationError(
            f"{script[0]} passes loaders to fit, and none is for {split!r}. {way_out} this task a datamodule."
        )
    return None


def _name_of(datamodule: LightningDataModule, script: list[str]) -> str:
    """A name for a script's data. If the DataModule saves no hyperparameters, the script's arguments identify it."""
    settings = snapshot(dict(datamodule.hparams), lambda tensor, _: tensor.tolist(), "hyper_parameters")
    arguments = set_apart(settings, []) or script
    return f"{type(datamodule).__name__} of {script[0]} with arguments {digest(repr(arguments))[:12]}"


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemoryError(
                "Evaluation ran out of memory. Give the candidate's and the champion's evaluation the same, smaller "
                f"global_batch_size. {type(error).__name__}: {str(error)[:500]}"
            ) from None
        raise


def work(link: Link, assignments: list[tuple[Payload[ScoredModel], list[Subset]]]) -> list[Scored]:
    """What the driver calls on each worker. It scores the model, and then any baseline."""
    return [_score(link, payload, chosen) for payload, chosen in assignments]


def _score(link: Link, payload: Payload[ScoredModel], chosen: list[Subset]) -> Scored:
    dataset = Dataset.open(Storage(), payload.spec.rows) if payload.spec.rows else None
    code_uri = payload.spec.datamodule_code_uri

    def evaluate(call: Fit) -> Scored:
        # The job's folder is the model's. A DataModule of this task must find today's files by their relative paths.
        with workspace(Storage(), code_uri, payload.job_id, "datamodule") if code_uri else nullcontext():
            return _evaluate(link, payload, dataset, call, chosen)

    # The first model's Trainer and weights refer to each other, and would otherwise still take their memory.
    if payload.spec.is_baseline:
        gc.collect()
    try:
        with with_own_code(payload):
            if payload.spec.predictor and dataset:
                return user_predictor.evaluate(link, payload, dataset, chosen)
            return with_model(payload, evaluate, dataset)
    except Exception as error:
        if not payload.spec.is_baseline or is_peer_gone(error):
            raise
        cause = building.as_typed(error)
        cause.message = f"In the baseline {payload.spec.checkpoint_uri}: {cause.message}"
        raise cause from None


def _evaluate(
    link: Link, payload: Payload[ScoredModel], dataset: Dataset | None, call: Fit, chosen: list[Subset]
) -> Scored:
    storage, place, asked, model = Storage(), process.current(), payload.spec.asked, call.model
    split, script, code_uri = asked.split, payload.spec.model.script, payload.spec.datamodule_code_uri
    code = archived_code(storage, code_uri) if code_uri else payload.code
    given, trained = payload.spec.model, payload.metadata
    # Keywords that this task gave are checked strictly, even if the checkpoint's own are read leniently.
    lenient = given.lenient_arguments and given.datamodule_kwargs == trained.datamodule_kwargs
    datamodule = builders.build_datamodule(replace(given, lenient_arguments=lenient), dataset, code)
    if script and datamodule is None and (dataset is None or payload.spec.model.reads_dataset):
        datamodule = _data_of_script(call, split, script)
        if dataset is None and datamodule is not None:
            asked = replace(asked, datamodule=_name_of(datamodule, script))
        dataset = None
    elif script and datamodule is None:
        link.say(
            f"{script[0]} takes no {{dataset}}, so the model gets the dataset's columns, not the script's loaders."
        )
    tests, feed = _uses_test_step(model), None
    if dataset is not None and datamodule is None:
        if payload.spec.model.collate is None:
            check_tensors(dataset.columns, of_script=bool(script))
        batching = Batching(payload.metadata.seed, link.rank, make_collate(payload.spec.model, payload.code))
        feed = EvaluationFeed(dataset, split, payload.spec.global_batch_size, batching)
        feed.keep_forms(payload.metadata.contract.forms if payload.metadata.contract else {})
        feed.collate_workers = collate_processes(payload.spec.shape)
    else:
        _redirect(datamodule or model, payload.spec, "test_dataloader" if tests else "val_dataloader")

    recorder = ScoringRecorder(None if feed is None else feed.rows_in, has_dataset=asked.dataset_uri is not None)
    options = payload.trainer_kwargs(xla=place.device.xla)
    verifying, resampling = Verifying(payload), Resampling(link, payload.spec, feed, chosen)
    trainer = builders.build_trainer(
        options, payload.spec.shape.strategy, [verifying, resampling, _Progress(link), recorder]
    )
    trainer.strategy.checkpoint_io = verifying.reader
    results: list[EvaluateResult] = []

    def after_test() -> None:
        metrics, rows = plain_metrics(trainer.callback_metrics), recorder.batches.rows if recorder.batches else 0
        if rows:
            results.append(replace(asked, metrics=metrics, rows=rows, scoring=recorder.scoring(trainer, metrics)))
            resampling.after_test(trainer, rows)

    evaluation_loop.after_pass(trainer, after_test)
    path = local_copy(payload.checkpoint, payload.job_id)
    try:
        with (
            _explaining_memory(),
            logged_values.moved_once(),
            building.giving_columns(of_script=bool(script and feed is not None)),
        ):
            run = trainer.test if tests else trainer.validate
            run(model, feed, ckpt_path=path, verbose=False, datamodule=datamodule)
    finally:
        node_cache.release(path.parent)
    if not results:
        raise ConfigurationError(f"The {split} loader gave no batch with a tensor whose rows could be counted.")
    return Scored(results[0], resampling.evidence)
