"""Training with the user's own script. Its Trainer gets our strategy, and its `fit` our checkpoints and progress."""

from collections.abc import Callable
from dataclasses import replace

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import ClusterEnvironment

from airflow_provider_rayxla.cluster.train import user_checkpoints
from airflow_provider_rayxla.cluster.train.artifacts import Artifacts
from airflow_provider_rayxla.cluster.train.attempt import Attempt
from airflow_provider_rayxla.cluster.trainer import builders
from airflow_provider_rayxla.cluster.trainer.workspace import command_line
from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.models import script_data
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.train import TrainResult
from airflow_provider_rayxla.upstream.lightning import trainers, user_objects
from airflow_provider_rayxla.upstream.lightning.scripts import initialize_on_cpu
from airflow_provider_rayxla.usercode import scripts

# The Trainer's arguments that the task overrides, with their defaults.
_OVERRIDDEN = {"accelerator": "auto", "devices": "auto", "num_nodes": 1, "strategy": "auto"}


class ScriptTraining:
    """Runs the script, and passes its call of `Trainer.fit` to `fit`."""

    def __init__(
        self,
        attempt: Attempt,
        artifacts: Artifacts,
        script: list[str],
        fit: Callable[[scripts.Fit], TrainResult | None],
    ) -> None:
        self.attempt, self.artifacts, self.script, self.fit = attempt, artifacts, script, fit
        self._said = self._has_called_fit = self._fitted = False
        self._result: TrainResult | None = None

    def run(self) -> TrainResult | None:
        arguments = command_line(self.script, self.attempt.payload.objects, self.attempt.dataset)
        self.attempt.link.tick()
        scripts.run(arguments, self._make_trainer, self._on_fit)
        if not self._fitted:
            raise scripts.never_fitted(self.script[0])
        return self._result

    def _make_trainer(self, trainer: Trainer, init: Callable[..., None], given: Json) -> None:
        spec, place = self.attempt.spec, process.current()
        alone = place.world_size == 1
        if self._fitted and not alone and given.get("devices") in (1, "1", [0]) and given.get("num_nodes", 1) == 1:
            # Lightning recommends a Trainer with one device for an exact test. The script may make it on rank 0 only,
            # so it must not depend on the other ranks.
            self.attempt.link.say("The Trainer with devices=1 that follows fit runs on each worker's CPU, on its own.")
            initialize_on_cpu(trainer, init, builders.without_default_bar(given))
            user_objects.hide_process_group(trainer)
            return
        self._report_overridden(given)
        own = {name: value for name, value in given.items() if name not in _OVERRIDDEN}
        own["plugins"] = [
            one for one in builders.as_list(own.get("plugins")) if not isinstance(one, ClusterEnvironment)
        ]
        added = builders.trainer_keywords(spec.trainer_kwargs)
        callbacks = [*builders.as_list(own.get("callbacks")), *builders.as_list(added.get("callbacks"))]
        options = {**own, **added, "callbacks": callbacks}
        # Without a DistributedSampler, a single worker gets its rows in the same order as when the script runs on its
        # own.
        if alone:
            options["use_distributed_sampler"] = False
        plain = alone and not place.device.xla and spec.shape.strategy == "ddp"
        builders.initialize(trainer, init, options, None if plain else spec.shape.strategy)
        strategy = trainer.strategy
        strategy.checkpoint_io = user_checkpoints.SharingCheckpointIO(strategy.checkpoint_io, self.artifacts)

    def _report_overridden(self, given: Json) -> None:
        shape = self.attempt.spec.shape
        chosen = {name: given[name] for name, default in _OVERRIDDEN.items() if given.get(name, default) != default}
        if chosen and not self._said:
            self._said = True
            plain = (str, int, list)
            asked = ", ".join(f"{k}={v if isinstance(v, plain) else type(v).__name__}" for k, v in chosen.items())
            self.attempt.link.say(
                f"The script's {asked} was overridden by the task's: {shape.num_workers} {shape.device} worker(s) "
                f"with {shape.strategy}. Each worker's loader has the script's batch size."
            )

    def _keep_fingerprint(self, own: Json | None) -> None:
        first, *others = control.gather("describing the script's data", own)
        # Rows that the script divides among the ranks itself would be others with another number of workers.
        if first and all(other and script_data.is_same(first, other) for other in others):
            self.attempt.extras[script_data.KEY] = first
        else:
            self.attempt.link.say(
                "The script's training rows cannot be compared later. A predictor class would be safer."
            )

    def _on_fit(self, call: scripts.Fit) -> None:
        call = replace(call, model=builders.for_device(call.model))
        # Loading the model later runs the script up to its first call of `fit`, which may be a Tuner's.
        if not self._has_called_fit and not self.attempt.spec.model.predictor:
            script_data.record(call, self._keep_fingerprint)
        self._has_called_fit = True
        if trainers.is_tuning(call.trainer):
            self.attempt.prepare_warm_start(call.trainer)
            call.run()
            return
        if self._fitted:
            raise ConfigurationError(
                f"{self.script[0]} calls Trainer.fit a second time, but a task is one run, with one series of "
                f"checkpoints. Give each fit a task of its own, joined by warm_start. The first fit's checkpoints "
                f"are in {self.attempt.run.uri}."
            )
        self._fitted = True
        self._result = self.fit(call)
        user_checkpoints.share_after_fit(call.trainer, self.artifacts)
        self.attempt.link.update(phase="finishing the script")
