"""A subclass of Lightning's loop for validation and testing, through which the caller can divide the batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from lightning.fabric.utilities import data
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _EvaluationLoop
from lightning.pytorch.trainer import call as hooks
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _Sync
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from airflow_provider_rayxla.upstream.lightning.loops import as_subclass

# Evaluates a batch that has this index, with all of Lightning's hooks.
Step = Callable[[Any, int], None]


@dataclass(frozen=True)
class WholeLoader:
    """Stands where a loader's only batch would. The loop calls `evaluate`, which runs the steps that it wants."""

    evaluate: Callable[[Step], None]


class Passes(Protocol):
    """What the loop asks of its caller."""

    def around_loaders(self) -> AbstractContextManager[None]:
        """Entered while the loaders are made."""

    def around_pass(self) -> AbstractContextManager[None]:
        """Entered for each whole validation or test."""

    def stand_ins(self, trainer: Trainer, loaders: list[Any], limits: list[int | float], *, plain: bool) -> list[Any]:
        """What one pass iterates over in place of each loader. Only a `plain` pass can take a `WholeLoader`."""


@dataclass(frozen=True)
class Logged:
    """One call of `self.log` in a step. The value is a tensor, or None for a torchmetrics object."""

    hook: str
    name: str
    value: torch.Tensor | None
    options: dict[str, Any]


class _Results(_ResultCollection):
    """Keeps what `self.log` is given. It reduces nothing over the ranks, whatever `sync_dist` says."""

    recorded: list[Logged] | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        # Without `sync_dist`, Lightning would advise using it.
        options.update(sync_dist=True, sync_dist_fn=_Sync.no_op, sync_dist_group=None, rank_zero_only=False)
        super().log(fx, name, value, **options)
        if self.recorded is not None:
            if options.get("batch_size") is None:
                options["batch_size"] = self.batch_size
            self.recorded.append(Logged(fx, name, value.detach() if torch.is_tensor(value) else None, options))


class _Loop(_EvaluationLoop):
    passes: Passes

    def setup_data(self) -> None:
        with self.passes.around_loaders():
            super().setup_data()

    def run(self) -> Any:
        with self.passes.around_pass():
            return super().run()

    def reset(self) -> None:
        trainer, combined = self.trainer, self._combined_loader
        assert combined is not None
        loaders = combined.flattened
        if trainer.state.fn == "fit":
            for loader in loaders:
                data._set_sampler_epoch(loader, trainer.current_epoch)
        step = getattr(trainer.lightning_module, "test_step" if trainer.testing else "validation_step")
        plain = self._is_sequential and not is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
        # The iterator that is made here keeps the stand-ins, while `trainer.val_dataloaders` shows the user's own.
        combined.flattened = self.passes.stand_ins(trainer, loaders, self.max_batches, plain=plain)
        try:
            super().reset()
        finally:
            combined.flattened = loaders

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        step = super()._evaluation_step
        if isinstance(batch, WholeLoader):
            batch.evaluate(lambda own, index: step(own, index, dataloader_idx, None))
        else:
            step(batch, batch_idx, dataloader_idx, dataloader_iter)


def install(trainer: Trainer, passes: Passes) -> None:
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        as_subclass(loop, _Loop).passes = passes
        as_subclass(loop._results, _Results)


def _results(trainer: Trainer) -> Any:
    return trainer._results


def set_batch_rows(trainer: Trainer, rows: int) -> None:
    """Say how many rows the current batch has. Lightning would guess that from its first tensor."""
    _results(trainer).batch_size = rows


@contextmanager
def recording(trainer: Trainer) -> Iterator[list[Logged]]:
    results = _results(trainer)
    results.recorded = []
    try:
        yield results.recorded
    finally:
        results.recorded = None


def log_instead(trainer: Trainer, calls: list[Logged]) -> None:
    """Forget what the steps have logged for the current loader, and log `calls`."""
    results, objects = _results(trainer), {}
    for key, item in list(results.items()):
        if item.meta.dataloader_idx == results.dataloader_idx and item.meta.fx.startswith(
            ("validation_step", "test_step")
        ):
            objects[item.meta.metric_attribute] = results.pop(key).value
    for call in calls:
        value, attribute = call.value, call.options.get("metric_attribute")
        if value is None:
            value = objects[attribute] if attribute in objects else trainer.lightning_module.get_submodule(attribute)  # type: ignore[assignment,arg-type]
        results.log(call.hook, call.name, value, **call.options)


def after_pass(trainer: Trainer, action: Callable[[], None]) -> None:
    """Call `action` at the end of `validate` or `test`. No hook comes after its metrics and before its teardown."""
    for loop in (trainer.validate_loop, trainer.test_loop):

        def on_run_end(stock: Callable[[], Any] = loop.on_run_end) -> Any:
            outputs = stock()
            action()
            return outputs

        loop.on_run_end = on_run_end  # type: ignore[method-assign]


def _call_hooks(trainer: Trainer, event: str) -> None:
    name = f"on_{'test' if trainer.testing else 'validation'}_{event}"
    hooks._call_callback_hooks(trainer, name)
    hooks._call_lightning_module_hook(trainer, name)


def run_again(trainer: Trainer, batches: Iterable[Any]) -> None:
    """Within `after_pass`, test on `batches`, and replace the metrics by what the steps log. `end_again` must follow.

    The hooks of the model and the callbacks run. The strategy's for the start and the end do not: they need all ranks.
    """
    loop, stage = (trainer.test_loop, "test") if trainer.testing else (trainer.validate_loop, "validation")
    connector = trainer._logger_connector
    connector.reset_results()
    connector.reset_metrics()
    _results(trainer).clear()
    hooks._call_lightning_module_hook(trainer, f"on_{stage}_model_eval")
    _call_hooks(trainer, "start")
    _call_hooks(trainer, "epoch_start")
    for index, batch in enumerate(batches):
        loop._evaluation_step(batch, index, 0, None)
    connector.epoch_end_reached()
    connector.update_eval_epoch_metrics()


def end_again(trainer: Trainer) -> None:
    """Run the hooks that end a test, and add the metrics that they log."""
    _call_hooks(trainer, "epoch_end")
    trainer._logger_connector.on_epoch_end()
    _call_hooks(trainer, "end")
    trainer._logger_connector.reset_results()
