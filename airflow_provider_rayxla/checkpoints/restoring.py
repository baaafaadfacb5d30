"""Loading a checkpoint into a Trainer: all of its state through a `CheckpointIO`, or only weights for a warm start."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from airflow_provider_rayxla.checkpoints import pickled_objects, proofs
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.reading import OPTIMIZERS, WEIGHTS, read_checkpoint, with_objects
from airflow_provider_rayxla.distributed import control, shards
from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.store import node_cache
from airflow_provider_rayxla.usercode.archived_code import ArchivedCode


def local_copy(checkpoint: Checkpoint, job_id: str) -> Path:
    """The checkpoint's file on this node, downloaded once. Pass its folder to `node_cache.release` after reading it."""
    name = digest([checkpoint.uri, job_id])
    return node_cache.made_once("checkpoints", name, lambda to: checkpoint.fetch(to / "model.ckpt")) / "model.ckpt"


class SafeCheckpointIO(TorchCheckpointIO):
    """Reads any Lightning checkpoint. `step` is then its global step, and `proof` its entry of that name.

    What is pickled in it is built only if `own_code` says that this process runs the code that wrote it, as its
    own or as the archive `code`. The tensors under the keys `lazy` are read only when they are used.
    """

    def __init__(
        self, uri: str, lazy: tuple[str, ...] = (OPTIMIZERS,), *, own_code: bool, code: ArchivedCode | None = None
    ) -> None:
        super().__init__()
        self.uri, self.lazy, self.own_code, self.code = uri, lazy, own_code, code
        self.step: int | None = None
        self.proof: Json | None = None

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Json:
        content = read_checkpoint(Path(path), self.uri, lazy=self.lazy)
        if "optimizer_states" not in content:
            raise ConfigurationError(f"{self.uri} holds weights only, so it cannot be resumed. Pass it as warm_start.")
        self.step, self.proof = int(content["global_step"]), content.get(proofs.KEY)
        if self.own_code:
            return with_objects(content, self.code)
        if places := pickled_objects.needed_places(content):
            raise ConfigurationError(
                f"{self.uri} cannot be resumed here: it has a pickled object at {list(places[0])}, which is built only "
                "in its own store and by the code that wrote it. Pass it as warm_start, or use that working_dir."
            )
        return content


class ForwardingCheckpointIO(CheckpointIO):
    """Passes every call on to `inner`, which may be the user's plugin. A subclass changes one of the calls."""

    def __init__(self, inner: CheckpointIO) -> None:
        self.inner = inner

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.inner.save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Json:
        return self.inner.load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        self.inner.remove_checkpoint(path)

    def teardown(self) -> None:
        self.inner.teardown()


class ResumeCheckpointIO(ForwardingCheckpointIO):
    """Gives `reader` the file that a run resumes from, at `path`. The user's own files stay with the user's plugin."""

    def __init__(self, inner: CheckpointIO, path: Path, reader: SafeCheckpointIO) -> None:
        super().__init__(inner)
        self.path, self.reader = path, reader

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Json:
        if path == self.path:
            return self.reader.load_checkpoint(path)
        return super().load_checkpoint(path, *args, **kwargs)


def load_weights(
    strategy: Strategy, checkpoint: Checkpoint, job_id: str, say: Callable[[str], None], *, grows: bool
) -> None:
    """Load the weights whose names and shapes match, and report the others. A sharded model reads only its pieces."""
    path, uri = local_copy(checkpoint, job_id), checkpoint.uri
    try:
        content = read_checkpoint(path, uri, checkpoint.storage, (OPTIMIZERS, WEIGHTS))
        unbuilt = {place[1] for place in pickled_objects.needed_places(content) if place[0] == WEIGHTS}
        weights = {name: value for name, value in content[WEIGHTS].items() if name not in unbuilt}
        _load_what_fits(strategy, weights, uri, say, grows)
        # A barrier. Otherwise the first worker to finish would remove the file before the node's others have asked for
        # it.
        control.gather("loading the warm start", None)
    finally:
        node_cache.release(path.parent)


def _shapes(weights: Json) -> dict[str, tuple[int, ...]]:
    return {name: tuple(getattr(value, "shape", ())) for name, value in weights.items()}


def _has_more_rows(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return len(old) == len(new) and old[1:] == new[1:] and old[:1] < new[:1]


def _load_what_fits(strategy: Strategy, weights: Json, uri: str, say: Callable[[str], None], grows: bool) -> None:
    model = strategy.lightning_module
    assert model is not None
    old, own = _shapes(weights), _shapes(model.state_dict())
    reshaped = {name: f"{name} {old[name]} -> {own[name]}" for name in own if old.get(name, own[name]) != own[name]}
    grown = {name: reshaped.pop(name) for name in list(reshaped) if grows and _has_more_rows(old[name], own[name])}
    fitting = {name: value for name, value in weights.items() if old[name] == own.get(name)}
    if not fitting and not grown:
        raise ConfigurationError(
            f"No weight of warm_start {uri} fits the model. "
            f"It has {name_some(weights, 3)}; the model has {name_some(own, 3)}."
        )
    strategy.load_model_state_dict({WEIGHTS: fitting}, strict=False)
    # This comes second, because a model that was built on the meta device gets its initial values in the load above.
    for name in grown:
        rows = shards.whole(model.state_dict()[name])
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
