"""Keeping MLflow's client from every server, in the processes of `rayxla run`. It does not import MLflow itself."""

import atexit
import secrets
import shutil
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.upstream.patching import run_after


def _replace_servers() -> None:
    from airflow_provider_rayxla.upstream.mlflow import RecordingStore

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="rayxla-mlflow-"), ignore_errors=True)
    RecordingStore(Path(folder, "log"), secrets.token_hex(16)).replace_every_server()


class _OnImport:
    """Acts as soon as MLflow is imported, since a user's module may call it in its next line."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "mlflow" else None
        # A folder of the user's that is only called mlflow has no origin.
        if spec and spec.origin:
            run_after(spec.loader, "exec_module", _replace_servers)
        return spec


def keep_mlflow_local() -> None:
    if getattr(sys.modules.get("mlflow"), "__file__", None):
        _replace_servers()
    else:
        sys.meta_path.insert(0, _OnImport)
