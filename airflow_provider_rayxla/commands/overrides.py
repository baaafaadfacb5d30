"""What `rayxla run` changes in a task, so that it runs here, apart from the DAG's own store and cluster."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.local.isolation import TRACKING_PREFIXES
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.errors import ConfigurationError

RAY_CONN_ID = "ray_default"
# A callback reaches the worker as JSON, like the user's own, so it is named by its class path.
_LAST_VALIDATION = {"class_path": "airflow_provider_rayxla.cluster.train.last_validation.LastValidation"}
_LOCAL_DEVICES = ("cpu", "xla-cpu")
_INSTALLERS = ("pip", "uv", "conda")
# The other keys of `runtime_env` name an image, an interpreter or archives that exist only on the real cluster.
_KEPT_OF_RUNTIME_ENV = ("env_vars", "excludes")


@dataclass(frozen=True)
class Overrides:
    """`sources` maps a task id to a local sample. The key None has the sample for all other tasks."""

    store: Path
    fallback_device: str
    device: str | None = None
    num_workers: int = 1
    max_steps: int | None = None
    sources: Mapping[str | None, Path] = field(default_factory=dict)
    install: bool = False

    def before_rendering(self, task: Any) -> None:
        """Replace these arguments before their templates run, which might need a variable or a connection."""
        fixed = {
            **dict.fromkeys(("aws_conn_id", "gcp_conn_id", "source_conn_id", "mlflow_conn_id")),
            **dict.fromkeys(("output_prefix", "scaling_kwargs", "resources_per_worker")),
            **dict.fromkeys(("devices_per_worker", "entrypoint_num_gpus", "entrypoint_resources", "entrypoint_memory")),
            **dict.fromkeys(("forward_credentials", "deferrable"), False),
            "store": str(self.store),
            "poll_interval": 0.5,
            "num_workers": self.num_workers,
            "strategy": "ddp",
            "max_failures": 0,
            **({"device": self.device} if self.device else {}),
        }
        for name in fixed.keys() & {*task.template_fields, "deferrable"}:
            setattr(task, name, fixed[name])
        if hasattr(task, "ray_cluster"):
            task.set_ray(RAY_CONN_ID, None)
        sample = self.sources.get(task.task_id) or self.sources.get(None)
        if sample and getattr(task, "source", None) is not None:
            task.source = _sample_for(sample, task.source)
            if re.search(r"://|\{\{", str(getattr(task, "history", None))):
                print(f"[rayxla] {task.task_id} gets no history, which is not on this machine. Its rows have no past.")
                task.history = []

    def after_rendering(self, task: Any) -> None:
        if hasattr(task, "device") and task.device not in _LOCAL_DEVICES and not self.device:
            task.device = "cpu" if task.device == "gpu" else self.fallback_device
        if hasattr(task, "runtime_env"):
            kept = (*_KEPT_OF_RUNTIME_ENV, *(_INSTALLERS if self.install else ()))
            task.runtime_env = {
                k: v for k, v in arguments.as_dict("runtime_env", task.runtime_env).items() if k in kept
            }
            if variables := task.runtime_env.get("env_vars"):
                given = arguments.as_dict("env_vars", variables)
                task.runtime_env["env_vars"] = {k: v for k, v in given.items() if not k.startswith(TRACKING_PREFIXES)}
        if self.max_steps and hasattr(task, "trainer_kwargs"):
            given = arguments.as_dict("trainer_kwargs", task.trainer_kwargs)
            own = given.get("callbacks") or []
            callbacks = [*(own if isinstance(own, list) else [own]), _LAST_VALIDATION]
            limits = {"max_steps": self.max_steps, "min_epochs": None, "min_steps": None}
            task.trainer_kwargs = {**given, **limits, "callbacks": callbacks}


def _sample_for(sample: Path, source: Any) -> Any:
    if not isinstance(source, Mapping):
        return str(sample)
    found = {split: next(iter(sorted([*sample.glob(split), *sample.glob(f"{split}.*")])), None) for split in source}
    if missing := [split for split, path in found.items() if path is None]:
        raise ConfigurationError(
            f"The task's source is given by split, so --source must be a folder with a file or a folder for each. "
            f"{sample} has none named {missing[0]!r}."
        )
    return {split: str(path) for split, path in found.items()}
