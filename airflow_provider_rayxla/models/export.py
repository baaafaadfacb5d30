"""Writing a checkpoint with all that it needs into a folder, which is a small store and an MLflow model at once.

Nothing of the model is run, and no ML library is imported.
"""

import json
import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from airflow_provider_rayxla.checkpoints import predictors
from airflow_provider_rayxla.checkpoints.checkpoint import METADATA_SUFFIX, Checkpoint, fetch_checked, shard_uri
from airflow_provider_rayxla.models import mlflow_files
from airflow_provider_rayxla.protocol import script_arguments
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.protocol.dataset import Recipe
from airflow_provider_rayxla.protocol.errors import ConfigurationError, StoreError
from airflow_provider_rayxla.protocol.model import ObjectArgument
from airflow_provider_rayxla.protocol.proof import Dependencies
from airflow_provider_rayxla.store import object_arguments
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.models import proofs
from airflow_provider_rayxla.store.root import Store

INDEX = "rayxla.json"
_INLINE_TABLE = re.compile(r"/uploads/[0-9a-f]{32}/(dataframe|records)-\w+\.\w+$")
_PACKAGE = Path(__file__).parent.parent
# The parts of this package that load a model. They go into the folder, since installing it would bring Airflow.
_SERVING_SIDE = (
    *("__init__.py", "errors.py", "opening.py", "checkpoints", "data", "devices", "distributed", "models"),
    *("protocol", "store", "strategies", "upstream", "usercode"),
)
# Only a cluster needs these, though the user's code may import them.
_NOT_FOR_A_SERVICE = ("torch-xla", "libtpu", "torch-neuronx", "airflow-provider-rayxla")


def checkpoint_in(folder: Path) -> str:
    """The URI of the checkpoint in an exported folder."""
    index = Store(Storage(), str(folder.resolve())).read(str(folder.resolve() / INDEX), "export")
    if index is None:
        raise ConfigurationError(f"{folder} is not an exported model: it has no {INDEX}.")
    return str(index["checkpoint_uri"])


class _Copier:
    """Copies objects from any store into `target`. Each method returns what it was given, as it is there."""

    def __init__(self, storage: Storage, target: Store) -> None:
        self.storage, self.target = storage, target

    def _path(self, uri: str) -> Path:
        Path(uri).parent.mkdir(parents=True, exist_ok=True)
        return Path(uri)

    def file(self, uri: str | None, folder: str) -> str | None:
        """An object that is named by its content, in its store's top-level `folder`."""
        if uri is None:
            return None
        copy = self.target.uri(folder, uri.rpartition(f"/{folder}/")[2])
        try:
            self.storage.download(uri, self._path(copy))
        except FileNotFoundError:
            raise StoreError(f"The model needs {uri}, which is gone.") from None
        return copy

    def argument(self, name: str, record: ObjectArgument) -> ObjectArgument:
        copy = self.target.upload_uri(record["sha256"], object_arguments.file_name(record["uri"]))
        object_arguments.download(self.storage, name, record, self._path(copy))
        return {**record, "copy_uri": copy}

    def recipe(self, recipe: Recipe) -> Recipe:
        preparation, code_uri = recipe.preparation, self.file(recipe.preparation.code_uri, "code")
        function, schema = (
            one and replace(one, code_uri=code_uri) for one in (preparation.transform, preparation.row_schema)
        )
        state_uri = self.file(preparation.state_uri, "states")
        joins = [replace(join, source=[self.table(uri) for uri in join.source]) for join in preparation.joins]
        return replace(
            recipe,
            preparation=replace(preparation, transform=function, row_schema=schema, state_uri=state_uri, joins=joins),
        )

    def table(self, source: str) -> str:
        """A joined table stays where it is, unless it was a DataFrame or records, which only the store has."""
        return (self.file(source, "uploads") or source) if _INLINE_TABLE.search(source) else source

    def dataset(self, uri: str) -> str:
        record = Dataset.open(self.storage, uri).record
        splits = {
            split: in_parallel(lambda shard: replace(shard, uri=self.file(shard.uri, "cache")), shards, threads=4)  # type: ignore[arg-type]
            for split, shards in record.splits.items()
        }
        return self.target.publish(
            self.target.uri("datasets"), "dataset", to_json(replace(record, splits=splits, sources={}))
        )

    def weights(self, checkpoint: Checkpoint) -> str:
        uri = self.target.uri("runs", checkpoint.uri.rpartition("/runs/")[2])
        checkpoint.fetch(self._path(uri))
        for name, checksum in checkpoint.own_record().shards.items():
            fetch_checked(self.storage, shard_uri(checkpoint.uri, name), self._path(shard_uri(uri, name)), checksum)
        return uri


def _with_contract(checkpoint: Checkpoint) -> CheckpointMetadata:
    """A checkpoint of format 1 has no contract. It is reconstructed now, while its dataset is at hand."""
    record = checkpoint.own_record()
    if record.contract or not record.recipe:
        return record
    from airflow_provider_rayxla.data.sources.recovery import recover  # This imports pyarrow.

    return replace(record, contract=recover(checkpoint.storage, record)[0])


def _copy_model(checkpoint: Checkpoint, target: Store) -> tuple[str, list[Dependencies]]:
    """Returns the copy's URI, and the dependencies of each piece of the user's code."""
    copier, record, predictor = (
        _Copier(checkpoint.storage, target),
        _with_contract(checkpoint),
        predictors.find(checkpoint),
    )
    contract, used = record.contract, [record.dependencies]
    if contract and contract.proof_uri:
        used.insert(0, proofs.read(checkpoint.storage, contract.proof_uri).dependencies)
        contract = replace(contract, proof_uri=copier.file(contract.proof_uri, "uploads"))
    script_runs = not predictor and script_arguments.DATASET in script_arguments.named_in(record.script or [])
    copy = replace(
        record,
        code_uri=copier.file(record.code_uri, "code"),
        state_uri=copier.file(record.state_uri, "states"),
        recipe=record.recipe and copier.recipe(record.recipe),
        contract=contract,
        object_args={}
        if predictor and record.script
        else {name: copier.argument(name, one) for name, one in record.object_args.items()},
        dataset_uri=copier.dataset(record.dataset_uri) if record.dataset_uri and script_runs else None,
        training_rows_uri=copier.file(record.training_rows_uri, "uploads"),
        ledger=[],
    )
    uri = copier.weights(checkpoint)
    target.write(uri + METADATA_SUFFIX, "checkpoint", to_json(copy))
    if predictor:
        files = predictor.files and copier.argument("the predictor's files", predictor.files)
        own = replace(predictor, code_uri=copier.file(predictor.code_uri, "code"), files=files)
        predictors.publish(Checkpoint(target.storage, uri, copy), own, predictors.find_proof(checkpoint))
        used.append(predictor.dependencies)
    return uri, [one for one in used if one]


def _requirements(record: CheckpointMetadata, used: list[Dependencies]) -> str:
    # A checkpoint from before release 0.3 has only the versions of the main packages.
    main = {name: record.versions.get(name) for name in ("lightning", "numpy", "pandas", "pyarrow", "torch")}
    main |= {"pandera": None} if record.recipe and record.recipe.preparation.row_schema else {}
    pins = main | {name: version for one in used for name, version in one.requirements.items()}
    lines = [
        f"{name}=={version.partition('+')[0]}" if version else name
        for name, version in sorted(pins.items())
        if name not in _NOT_FOR_A_SERVICE
    ]
    unreleased = {name for one in used for name, version in one.packages.items() if version.startswith("checksum")}
    notes = [f"# {name} was not installed from a release. Install the same code." for name in sorted(unreleased)]
    return "".join(f"{line}\n" for line in (*lines, *notes))


def _fill(checkpoint: Checkpoint, folder: Path) -> None:
    store, record = Store(Storage(), str(folder)), checkpoint.own_record()
    uri, used = _copy_model(checkpoint, store)
    origin = {"exported_from": checkpoint.uri}
    store.write(store.uri(INDEX), "export", {"checkpoint_uri": uri, **origin})
    (folder / "requirements.txt").write_text(_requirements(record, used))
    for name, content in mlflow_files.describe(Checkpoint.open(store.storage, uri).own_record(), origin).items():
        (folder / name).write_text(json.dumps(content, indent=2))
    for name in _SERVING_SIDE:
        source, copy = _PACKAGE / name, folder / "code" / _PACKAGE.name / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copyfile(source, copy)


def export(checkpoint: Checkpoint, folder: str | os.PathLike[str]) -> Path:
    """The folder appears whole or not at all."""
    if "://" in os.fspath(folder):
        raise ConfigurationError(f"A model is exported to a local folder, and {folder} is none. Upload it afterwards.")
    target = Path(folder).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigurationError(f"{folder} exists and is not an empty folder. Export each model to a new one.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        _fill(checkpoint, draft)
        draft.replace(target)
    return Path(folder)
