"""Starting a model from another's weights."""

from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.checkpoint_files import OPTIMIZERS, WEIGHTS, read_checkpoint
from airflow_provider_rayxla.cluster.train.starting_point import Say, local_copy
from airflow_provider_rayxla.distributed import control, shards
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.store import node_cache


def load_weights(strategy: Any, checkpoint: Checkpoint, job_id: str, say: Say, *, grows: bool) -> None:
    """Load the weights that fit, and name the others. Of a model that is split, each worker reads its own pieces."""
    path, uri = local_copy(checkpoint, job_id), checkpoint.uri
    try:
        content = read_checkpoint(path, uri, checkpoint.storage, (OPTIMIZERS, WEIGHTS))
        _load_what_fits(strategy, content[WEIGHTS], uri, say, grows)
        # Or the first to be done would remove the file before the node's other workers have asked for it.
        control.gather("loading the warm start", None)
    finally:
        node_cache.release(path.parent)


def _shapes(weights: Json) -> dict[str, tuple[int, ...]]:
    return {name: tuple(getattr(value, "shape", ())) for name, value in weights.items()}


def _has_more_rows(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return len(old) == len(new) and old[1:] == new[1:] and old[:1] < new[:1]


def _load_what_fits(strategy: Any, weights: Json, uri: str, say: Say, grows: bool) -> None:
    old, own = _shapes(weights), _shapes(strategy.lightning_module.state_dict())
    reshaped = {name: f"{name} {old[name]} -> {own[name]}" for name in own if old.get(name, own[name]) != own[name]}
    grown = {name: reshaped.pop(name) for name in list(reshaped) if grows and _has_more_rows(old[name], own[name])}
    fitting = {name: value for name, value in weights.items() if old[name] == own.get(name)}
    if not fitting and not grown:
        raise ConfigurationError(
            f"No weight of warm_start {uri} fits the model. "
            f"It has {name_some(weights, 3)}; the model has {name_some(own, 3)}."
        )
    strategy.load_model_state_dict({WEIGHTS: fitting}, strict=False)
    # Only now has a model that was built on the meta device its first values.
    for name in grown:
        rows = shards.whole(strategy.lightning_module.state_dict()[name])
        rows[: old[name][0]] = weights[name][...]
        strategy.load_model_state_dict({WEIGHTS: {name: rows}}, strict=False)
    say(f"Warm start from {uri}: loaded {len(fitting) + len(grown)} of the model's {len(own)} tensors.")
    for line in grown.values():
        say(f"Grown, with the old rows first and fresh ones after them: {line}.")
    for what, names in (
        ("Of another shape, so left as initialized", list(reshaped.values())),
        ("Not in the checkpoint, so left as initialized", [name for name in own if name not in weights]),
        ("Not in the model, so ignored", [name for name in weights if name not in own]),
    ):
        if names:
            say(f"{what}: {name_some(names, 50)}.")
