"""Catching a mistyped module in the driver, before any worker is asked for and without importing it."""

from __future__ import annotations

from importlib.util import find_spec

from airflow_provider_rayxla.protocol.train import ModelSpec
from airflow_provider_rayxla.usercode.building import no_such_module


def check_modules(model: ModelSpec) -> None:
    for argument in ("model", "collate", "datamodule"):
        reference = getattr(model, argument)
        if reference and find_spec(top := reference.partition(":")[0].partition(".")[0]) is None:
            raise no_such_module(top, argument)
