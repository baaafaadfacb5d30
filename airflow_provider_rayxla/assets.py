"""The Airflow assets of promoted models."""

from airflow.sdk import Asset

MODEL_GROUP = "rayxla-model"


def model_asset(model_name: str, alias: str = "production") -> Asset:
    """The asset that gets an event with each promotion or rollback of this alias. Schedule on it."""
    return Asset(name=f"{model_name}@{alias}", uri=f"rayxla://models/{model_name}/{alias}", group=MODEL_GROUP)


def snapshot_asset(model_name: str, alias: str) -> Asset:
    """The asset whose events give the UI each version's curves and data, which are too large for the model's own."""
    uri = f"rayxla://snapshots/{model_name}/{alias}"
    return Asset(name=f"snapshot of {model_name}/{alias}", uri=uri, group="rayxla-snapshot")
