"""A checkpoint's model on a worker, built as it was for its training but with no weights loaded yet."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import lightning

from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.model_inputs import Payload
from airflow_provider_rayxla.cluster.trainer.workspace import command_line, workspace
from airflow_provider_rayxla.models import script_settings
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.usercode import scripts

T = TypeVar("T")


def with_model(payload: Payload[Any], use: Callable[[scripts.Fit], T], dataset: Dataset | None = None) -> T:
    """Call `use` with the model, and with the data that a script gave to `fit`.

    A script is given `dataset`, but with the training split that it was trained on, since it may build the model from
    those rows.
    """
    metadata, spec, storage = payload.metadata, payload.spec.model, Storage()
    lightning.seed_everything(metadata.seed, workers=True, verbose=False)
    if not spec.script:
        # Only a script brings a Trainer. Evaluation and prediction build their own.
        return use(scripts.Fit(cast(lightning.Trainer, None), builders.build_model(spec, payload.objects)))
    training = Dataset.open(storage, metadata.dataset_uri) if metadata.dataset_uri else None
    builders.quieten()

    def unwrapped(call: scripts.Fit) -> T:
        call.model = builders.for_device(call.model)
        script_settings.check_when_loaded(call.model, spec.model)
        return use(call)

    with workspace(storage, metadata.code_uri, payload.job_id):
        return scripts.until_fit(
            command_line(spec.script, payload.objects, dataset or training, training), unwrapped, seed=metadata.seed
        )
