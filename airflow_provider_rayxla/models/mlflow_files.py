"""The files that make an exported folder an MLflow model."""

import json
from typing import Any

from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.codec import Json

# MLflow passes a model one table, so this column marks the rows that are the others' history.
IS_HISTORY = "is_history"


def _signature(record: CheckpointMetadata) -> Json | None:
    """The raw columns, whose types the model checks itself.

    MLflow would cut 1.5 to 1 for a column of integers, read "false" as true, and refuse integers for floats
    and categories for text.
    """
    if not record.recipe or not record.contract or not record.contract.raw:
        return None
    features, preparation = record.recipe.feature_columns, record.recipe.preparation
    needed = {*features, *preparation.key_columns}
    read = {*needed, *record.contract.lagged}
    inputs = [
        {
            "name": column.name,
            "type": "any",
            "required": column.name in needed and column.join is None,
        }
        for column in record.contract.raw
        if not features or column.name in read or column.join is not None
    ]
    inputs += [{"name": IS_HISTORY, "type": "any", "required": True}] if preparation.grouping else []
    return {"inputs": json.dumps(inputs), "outputs": None, "params": None}


def describe(record: CheckpointMetadata, origin: Json) -> dict[str, Any]:
    """The content of each file by its name. JSON is YAML too, so MLflow reads these."""
    python = record.versions.get("python")
    flavor = {
        "loader_module": f"{__package__}.mlflow_model",
        "code": "code",
        "env": {"virtualenv": "python_env.yaml"},
        "python_version": python,
    }
    types = {column.name: column.type for column in record.contract.raw} if record.contract else {}
    model = {"flavors": {"python_function": flavor}, "metadata": {**origin, "column_types": types}}
    # `mlflow models serve` starts MLflow's server inside this environment.
    dependencies = ["-r requirements.txt", "mlflow-skinny"]
    return {
        "MLmodel": model | ({"signature": signature} if (signature := _signature(record)) else {}),
        "python_env.yaml": {"python": python, "build_dependencies": ["pip"], "dependencies": dependencies},
    }
