"""The private parts of Lightning that the jobs lean on. What they achieve is tested in test_resume.py."""

import pickle

import lightning
import numpy as np

from airflow_provider_rayxla.upstream.lightning import hyperparameters
from tests.user_code import models


def test_a_large_hyperparameter_is_neither_copied_nor_saved_but_stays_readable():
    scale = np.ones(4, np.float32)
    with hyperparameters.never_copying([scale]):
        model = models.Regression(scale)
    assert model._hparams_initial["scale"] is scale

    hyperparameters.hide_hyperparameters(model, [scale])

    assert model.hparams.scale is model.hparams["scale"] is model.hparams.get("scale") is scale
    assert (
        set(model.hparams)
        == set(model.hparams_initial)
        == set(pickle.loads(pickle.dumps(dict(model.hparams))))
        == {"hidden", "lr"}
    )


def test_the_loops_have_the_attributes_that_a_resume_sets():
    fit = lightning.Trainer(accelerator="cpu", logger=False).fit_loop

    for name in ("_restarting", "_resuming_from_checkpoint", "_can_stop_early", "_load_combined_loader_states"):
        assert hasattr(fit, name), name
    for loop in (fit, fit.epoch_loop):
        assert callable(loop.on_advance_end) and callable(loop.reset_restart_stage)
