"""Checking from its manifest alone that a dataset can feed a model, before any worker is started."""

from collections.abc import Mapping

from airflow_provider_rayxla.protocol.dataset import CARRIED, Column
from airflow_provider_rayxla.protocol.errors import (
    USE_A_PREDICTOR,
    ConfigurationError,
    DataError,
    did_you_mean,
    name_some,
)
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.store.datasets.dataset import Dataset


def check_batch_size(global_batch_size: int, shape: Shape) -> None:
    devices = shape.num_workers * (shape.devices_per_worker or 1)
    if global_batch_size % devices:
        raise ConfigurationError(
            f"global_batch_size={global_batch_size} does not divide evenly over {shape.num_workers} workers with "
            f"{shape.devices_per_worker} device(s) each. Use a multiple of {devices}."
        )


def check_tensors(columns: Mapping[str, Column], *, of_script: bool = False) -> None:
    """Refuse columns that cannot become tensors. Without `collate`, every column has to."""
    bad = [
        f"{name!r} ({facts['nulls']} nulls)" if facts["nulls"] else f"{name!r} ({facts['type']})"
        for name, facts in columns.items()
        if (facts["nulls"] or not facts["tensor"]) and not name.startswith(CARRIED)
    ]
    if bad:
        advice = "Drop, fill or encode them in the transform, or pass collate= to make the batches yourself."
        raise DataError(
            f"These columns cannot become tensors: {name_some(bad, 10)}. {USE_A_PREDICTOR if of_script else advice}"
        )


def check_weights(columns: Mapping[str, Column], name: str) -> None:
    if name not in columns:
        raise ConfigurationError(
            f"sample_weight is {name!r}, but the dataset has {name_some(columns, 10)}. "
            f"Return the weights from the transform.{did_you_mean(name, columns)}"
        )
    facts = columns[name]
    if facts["nulls"] or not facts["tensor"] or "list" in facts["type"]:
        found = f"{facts['nulls']} nulls" if facts["nulls"] else f"the type {facts['type']}"
        raise DataError(f"sample_weight: the column {name!r} has {found}, but must have one number in each row.")


def check_training_rows(dataset: Dataset, global_batch_size: int) -> None:
    if dataset.rows("train") < global_batch_size:
        raise DataError(
            f"The training split has {dataset.rows('train')} rows, fewer than one batch of {global_batch_size}. "
            "Lower global_batch_size."
        )
