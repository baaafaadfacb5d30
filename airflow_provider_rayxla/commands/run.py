"""`rayxla run`: the user's own DAG on this machine, with a local Ray and a directory as the store."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC
from importlib.util import find_spec
from pathlib import Path

from airflow_provider_rayxla.commands.overrides import RAY_CONN_ID, Overrides
from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.local.isolation import hostname, isolated_env
from airflow_provider_rayxla.local.process import ServiceError
from airflow_provider_rayxla.local.ray import RayCluster
from airflow_provider_rayxla.planning.arguments import as_dict, as_int
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError
from airflow_provider_rayxla.protocol.tracking import LOCAL_RUN

_REQUIRED_MODULES = ("ray", "torch", "lightning")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GOOD_STATES = ("success", "skipped")


def _sources(given: list[str]) -> dict[str | None, Path]:
    sources: dict[str | None, Path] = {}
    for text in given:
        task_id, named, path = (
            ("", "", text) if Path(text).exists() or "/" in text.partition("=")[0] else text.rpartition("=")
        )
        if not Path(path).exists() and not set("*?[") & set(path):
            raise ConfigurationError(f"--source is {path}, where this machine has no file or folder.")
        sources[task_id if named else None] = Path(path).absolute()
    return sources


def _overrides(options: argparse.Namespace) -> Overrides:
    if options.device and get_device(options.device).xla and not find_spec("torch_xla"):
        raise ConfigurationError(
            f"--device {options.device} needs torch-xla, from the `xla` extra. Or pass --device cpu."
        )
    if "://" in (options.store or ""):
        raise ConfigurationError(f"--store is {options.store}, but must be a folder on this machine.")
    return Overrides(
        sources=_sources(options.source),
        fallback_device="xla-cpu" if find_spec("torch_xla") else "cpu",
        device=options.device,
        num_workers=as_int("--num-workers", options.num_workers),
        max_steps=None if options.max_steps is None else as_int("--max-steps", options.max_steps),
        install=options.install,
        store=Path(options.store or tempfile.mkdtemp(prefix="rayxla-store-")).absolute(),
    )


def _isolate(folder: Path, file: Path, ray: RayCluster, kept: dict[str, str]) -> None:
    """From here on this process knows none of the user's connections, keys or Airflow settings."""
    settings = {
        "CORE__DAGS_FOLDER": file,
        "CORE__LOAD_EXAMPLES": False,
        "CORE__DAG_DISCOVERY_SAFE_MODE": False,
        "CORE__DAGBAG_IMPORT_TIMEOUT": 300,
        "CORE__HOSTNAME_CALLABLE": f"{hostname.__module__}.{hostname.__name__}",
        "DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": folder / "bundles",
        "LOGGING__LOGGING_LEVEL": "CRITICAL",
    }
    variables = {name: value for name, value in os.environ.items() if name.startswith("AIRFLOW_VAR_")}
    environment = {
        **isolated_env(folder),
        **kept,
        **variables,
        **{f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
        "AIRFLOW_HOME": str(folder),
        f"AIRFLOW_CONN_{RAY_CONN_ID.upper()}": json.dumps({"conn_type": "ray", "host": ray.url, "password": ray.token}),
    }
    os.environ.clear()
    os.environ.update(environment)


def _run(options: argparse.Namespace, stack: ExitStack) -> bool:
    file, began = Path(options.dag_file).absolute(), time.monotonic()
    if missing := [name for name in _REQUIRED_MODULES if not find_spec(name)]:
        raise ConfigurationError(
            f"`rayxla run` needs {', '.join(missing)}, from this package's `xla` or `cluster` extra."
        )
    if not file.is_file():
        raise ConfigurationError(f"There is no file {options.dag_file}.")
    conf, overrides = as_dict("--conf", options.conf), _overrides(options)

    def say(text: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {text}", flush=True)

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rayxla-run-", ignore_cleanup_errors=True)))
    # These variables survive the isolation, so that the user's own modules and earlier downloads are still found.
    kept = {"XDG_CACHE_HOME": str(Path.home() / ".cache")} | {
        name: os.environ[name] for name in ("XDG_CACHE_HOME", "PYTHONPATH") if name in os.environ
    }
    variables = {**kept, "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", LOCAL_RUN: "1"}
    ray = RayCluster(folder / "ray", env=variables, cpus=max(8, 2 * overrides.num_workers))
    stack.callback(ray.stop)
    ray.launch()
    say(f"Starting Ray and Airflow on this machine. The store is {overrides.store}")
    _isolate(folder / "airflow", file, ray, {**kept, "AIRFLOW__RAYXLA__STORE": str(overrides.store)})
    # Airflow reads its settings when it is first imported, so these imports must follow `_isolate`.
    from airflow_provider_rayxla.commands import dag_run  # isort: skip
    from airflow.utils.db import initdb

    initdb()
    dag = dag_run.load(file, options.dag_id)
    dag_run.check_task_ids(dag, [*options.skip, *filter(None, overrides.sources)])
    ray.wait_until_ready()

    date = options.logical_date
    run = dag_run.DagRun(dag, overrides, say)
    skip = [*options.skip, *dag_run.cluster_tasks(dag)]
    states = run.run(conf, date and date.replace(tzinfo=date.tzinfo or UTC), skip)
    say(", ".join(f"{name}: {'left out' if name in skip else state}" for name, state in states.items()))
    for cause in run.causes():
        print(f"\n{cause}", flush=True)
    return all(state in _GOOD_STATES for state in states.values())


def main(options: argparse.Namespace) -> int:
    stack = ExitStack()

    def stop(number: int, _frame: object) -> None:
        # Exit directly. Airflow would treat an exception as the failure of one task, and go on with the next.
        for other in _STOP_SIGNALS:
            signal.signal(other, signal.SIG_IGN)
        stack.close()
        os.write(sys.stderr.fileno(), b"Stopped.\n")
        os._exit(128 + number)

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        with stack:
            return 0 if _run(options, stack) else 1
    except (RayXLAError, ServiceError) as error:
        print(error, file=sys.stderr)
        return 2
