"""Building a model from a checkpoint. It imports torch only once it is called."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.model import ObjectArgument
from airflow_provider_rayxla.store import node_cache, object_arguments
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.checkpoints import Checkpoint
from airflow_provider_rayxla.usercode import building
from airflow_provider_rayxla.usercode.archived_code import archived_code
from airflow_provider_rayxla.usercode.checkpoint_files import read_checkpoint, read_tensors


def _fetch_argument(storage: Storage, name: str, record: ObjectArgument, scratch: Path) -> Any:
    uri = record["uri"]

    def download(target: Path) -> None:
        entries = object_arguments.list_files(storage, uri)
        object_arguments.check_unchanged(
            name, record, object_arguments.fetch(storage, uri, target, entries) if entries else None
        )

    if uri.endswith("/"):
        return str(node_cache.made_once("folders", record["sha256"], download))
    download(scratch / f"argument-{name}")
    return object_arguments.decode(uri, scratch / f"argument-{name}", read_tensors)


def load_weights(model: Any, content: Json) -> Any:
    """As Lightning's `load_from_checkpoint` does it, for a model that is already built."""
    model.configure_model()
    model.on_load_checkpoint(content)
    model.load_state_dict(content["state_dict"], strict=model.strict_loading)
    return model


def load_model(checkpoint: Checkpoint, set_up: Callable[[Any], None] = lambda model: None) -> Any:
    """`set_up` gets the model before its weights do."""
    metadata, storage = checkpoint.own_record(), checkpoint.storage
    code = archived_code(storage, metadata.code_uri) if metadata.code_uri else None
    with tempfile.TemporaryDirectory() as scratch:
        building.import_all(metadata.imports, code)
        objects = {
            name: _fetch_argument(storage, name, record, Path(scratch)) for name, record in metadata.object_args.items()
        }
        model = building.build(metadata.model, {**metadata.model_kwargs, **objects}, "model", code)
        set_up(model)
        content = read_checkpoint(checkpoint.download(Path(scratch, "model.ckpt")), checkpoint.uri)
        return load_weights(model, content).eval()
