import pickle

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
