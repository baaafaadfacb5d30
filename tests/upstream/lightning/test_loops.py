"""Our loops train as the stock ones do, and call their hooks. Resuming is tested in test_resume.py."""

import inspect
from contextlib import ExitStack

import lightning
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.tuner import Tuner

from airflow_provider_rayxla.upstream.lightning import loops


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    short = {"max_epochs": 1, "limit_train_batches": 2, "limit_val_batches": 1}
    return lightning.Trainer(accelerator="cpu", **{**quiet, **short, **options})


def seeded_model():
    torch.manual_seed(0)
    return BoringModel()


def test_the_weights_the_saved_loops_and_the_profilers_rows_are_those_of_stock_lightning():
    stock, ours = (trainer(max_epochs=2, profiler=SimpleProfiler()) for _ in range(2))
    loops.install(ours)

    for run in (stock, ours):
        run.fit(seeded_model())

    torch.testing.assert_close(ours.lightning_module.state_dict(), stock.lightning_module.state_dict(), atol=0, rtol=0)
    assert ours.fit_loop.state_dict() == stock.fit_loop.state_dict()
    assert set(ours.profiler.recorded_durations) == set(stock.profiler.recorded_durations)


def test_the_hooks_run_in_order_and_the_stop_is_settled_before_a_save():
    run, calls = trainer(), []
    loops.after_each_batch(run, lambda: calls.append("batch"))
    loops.after_each_epoch(run, lambda: calls.append("epoch"))
    loops.before_train_end(run, lambda: calls.append("end"))
    loops.install(run).hooks.before_stop_check.append(calls.append)

    run.fit(BoringModel())

    assert calls == [
        *("before training", "at the start of training", "at the start of an epoch"),
        *("after a batch", "batch"),
        *("after a batch", "after a validation", "batch"),
        *("after an epoch", "epoch", "end"),
    ]


def test_a_hook_runs_once_per_batch_after_a_tuner_and_in_a_second_fit(tmp_path):
    run, model, steps = trainer(default_root_dir=tmp_path), BoringModel(), []
    model.lr = 0.1
    loops.after_each_batch(run, lambda: steps.append(run.global_step))
    Tuner(run).lr_find(model, num_training=3)
    steps.clear()

    for epochs in (1, 2):
        loops.install(run).max_epochs = epochs
        run.fit(model)

    assert steps == [1, 2, 3, 4]


def test_a_hook_with_an_undo_ends_with_it_and_leaves_the_others():
    run, calls = trainer(), []
    with ExitStack() as undo:
        loops.around_each_fetch(run, lambda: calls.append("undone"), lambda: calls.append("undone"), undo)
        loops.around_each_fetch(run, lambda: calls.append("before"), lambda: calls.append("after"))

    run.fit(BoringModel())

    assert calls == ["before", "after"] * 2


def test_a_loop_of_the_users_own_class_keeps_its_methods():
    calls = []

    class Own(_FitLoop):
        def on_advance_end(self):
            super().on_advance_end()
            calls.append("own")

    run = trainer()
    run.fit_loop = Own(run, max_epochs=1)
    loops.after_each_epoch(run, lambda: calls.append("ours"))

    run.fit(BoringModel())

    assert calls == ["own", "ours"]


def test_a_run_with_no_step_left_ends_training_only_when_asked_and_only_once():
    run, model, ends = trainer(), BoringModel(), []
    loops.before_train_end(run, lambda: ends.append(run.global_step))
    run.fit(model)
    run.fit(model)
    assert ends == [2]

    loops.end_even_if_done(run)
    run.fit(model)
    run.fit(model)

    assert ends == [2, 2]


def test_the_fit_loop_still_broadcasts_sigterm_through_the_method_that_is_replaced():
    loop = lightning.Trainer(accelerator="cpu", logger=False).fit_loop.epoch_loop

    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(type(loop).advance)


def test_the_loops_have_the_attributes_that_a_resume_sets():
    fit = lightning.Trainer(accelerator="cpu", logger=False).fit_loop

    for name in ("_restarting", "_resuming_from_checkpoint", "_can_stop_early", "_load_combined_loader_states"):
        assert hasattr(fit, name), name
    for loop in (fit, fit.epoch_loop):
        assert callable(loop.on_advance_end) and callable(loop.reset_restart_stage)
