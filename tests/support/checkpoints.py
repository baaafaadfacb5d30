"""Checkpoints that no training wrote, for tests of what only reads their metadata."""

from dataclasses import MISSING, fields
from pathlib import Path

from airflow_provider_rayxla.checkpoints import pins
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.shape import Shape
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.store.models import promotion
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.models.measured import Measured


def metadata(**given):
    needed = {f.name: None for f in fields(CheckpointMetadata) if f.default is f.default_factory is MISSING}
    plain = {"model": "m:M", "imports": [], "workers": Shape("cpu"), "airflow": TaskRef("d", "r", "t")}
    plain |= {"lenient_arguments": False, "seed": 0}
    empty = {name: {} for name in ("trainer_kwargs", "runtime_env", "versions")}
    return CheckpointMetadata(**{**needed, **plain, **empty, **given})


def publish(store, uri, **given):
    return Checkpoint.publish(store, Path(__file__), uri, metadata(**given)).uri


def next_entry(history, uri):
    score = {"a": len(history)}
    return promotion.promote(history, Measured(uri, score, "d", "s"), None, promotion.Rules("a", "max"))[0]


def promote(store, uri, name="production"):
    """What the operator does for a candidate that wins."""
    alias = Alias(store, "m", name)

    def decide(history):
        pins.pin(alias, entry := next_entry(history, uri))
        return entry

    return alias.append(decide)
