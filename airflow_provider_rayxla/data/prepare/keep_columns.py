"""Carrying raw columns, such as ids, past a transform: each is its own row's, or there is an error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.data.prepare.origins import Run
from airflow_provider_rayxla.data.schema.columns import from_batch
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean


def _untraced(name: str, run: Run) -> ConfigurationError:
    way_out = f"return {name!r} unchanged, or" if name in run.given.column_names else "return"
    unseen = ""
    if name not in run.given.column_names:
        unseen = f" It does not get {name!r}, which was no column in training or is not among feature_columns."
    return ConfigurationError(
        f"keep_columns names {name!r}, but the transform's rows cannot be traced to the raw ones. Let it "
        f"{way_out} a DataFrame that keeps its index, which merge and reset_index replace.{unseen}"
    )


def kept_columns(names: Sequence[str], raw: pa.Table, prepared: pa.Table, run: Run | None) -> dict[str, Any]:
    """For the prepared rows, each named raw column, or else prepared one. Without a `run` there was no transform."""
    traced = run and any(name in raw.column_names for name in names)
    origins = run.origins(names) if run and traced else np.arange(len(raw))
    kept = {}
    for name in names:
        if name in raw.column_names:
            rows = run.as_returned(name) if run and origins is None else origins
            if run and rows is None:
                raise _untraced(name, run)
            kept[name] = from_batch({name: raw[name].take(rows)})[name]
        elif name in prepared.column_names:
            kept[name] = prepared[name]
        else:
            near = did_you_mean(name, {*raw.column_names, *prepared.column_names})
            raise ConfigurationError(
                f"keep_columns names {name!r}, which is neither a raw nor a prepared column.{near}"
            )
    return kept
