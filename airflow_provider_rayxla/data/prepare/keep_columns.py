"""`keep_columns`: raw columns, such as ids, that are put beside the prepared rows.

If it cannot be established which raw row a prepared row came from, the task fails rather than attach a wrong id.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_provider_rayxla.data.prepare.origins import TransformCall
from airflow_provider_rayxla.data.schema.columns import from_batch
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean


def _untraced(name: str, call: TransformCall) -> ConfigurationError:
    way_out = f"return {name!r} unchanged, or" if name in call.given.column_names else "return"
    unseen = ""
    if name not in call.given.column_names:
        unseen = f" It does not get {name!r}, which was no column in training or is not among feature_columns."
    return ConfigurationError(
        f"keep_columns names {name!r}, but the transform's rows cannot be traced to the raw ones. Let it "
        f"{way_out} a DataFrame that keeps its index, which merge and reset_index replace.{unseen}"
    )


def kept_columns(names: Sequence[str], raw: pa.Table, prepared: pa.Table, call: TransformCall | None) -> dict[str, Any]:
    """Return the named columns, with one value for each prepared row.

    A name stands for the raw column if there is one, and otherwise for the prepared column. `call` is None if there was
    no transform.
    """
    traced = call and any(name in raw.column_names for name in names)
    origins = call.origins(names) if call and traced else np.arange(len(raw))
    kept = {}
    for name in names:
        if name in raw.column_names:
            rows = call.as_returned(name) if call and origins is None else origins
            if call and rows is None:
                raise _untraced(name, call)
            kept[name] = from_batch({name: raw[name].take(rows)})[name]
        elif name in prepared.column_names:
            kept[name] = prepared[name]
        else:
            near = did_you_mean(name, {*raw.column_names, *prepared.column_names})
            raise ConfigurationError(
                f"keep_columns names {name!r}, which is neither a raw nor a prepared column.{near}"
            )
    return kept
