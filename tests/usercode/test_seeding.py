"""Loading a model seeds the random generators for its own thread alone."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import lightning
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from sklearn.model_selection import train_test_split

from airflow_provider_rayxla.upstream.standard_library import environment_variables
from airflow_provider_rayxla.usercode.seeding import seeded


def build():
    layers = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Embedding(4, 2), torch.nn.LSTM(2, 2))
    layers.append(torch.nn.MultiheadAttention(2, 1))
    drawn = [
        torch.randn(3),
        torch.rand_like(torch.ones(2)),
        torch.randperm(9),
        torch.nn.init.orthogonal_(torch.ones(2, 2)),
    ]
    drawn += [torch.distributions.Beta(1.0, 2.0).sample([2]), torch.randint_like(torch.ones(3), 2, 9)]
    others = [
        random.random(),
        np.random.rand(2).tolist(),
        train_test_split(range(9)),
        list(pd.Series(range(9)).sample(3)),
    ]
    lightning.seed_everything(5, verbose=False)
    again = [
        random.random(),
        np.random.randint(99),
        torch.rand(1).item(),
        list(torch.utils.data.random_split(range(9), [4, 5])[0]),
    ]
    return [tensor.tolist() for tensor in (*layers.parameters(), *drawn)], others, again


def test_a_load_beside_a_busy_thread_draws_what_training_drew_and_the_threads_draws_never_repeat():
    with isolate_rng(), environment_variables():
        lightning.seed_everything(3, verbose=False)
        expected = build()
    done, draws = threading.Event(), []

    def serve():
        while not done.is_set():
            draws.extend([random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()])

    with ThreadPoolExecutor(1) as pool, environment_variables():
        serving = pool.submit(serve)
        try:
            for _ in range(5):
                with seeded(3):
                    assert build() == expected
        finally:
            done.set()
        serving.result()

    assert len(set(draws)) == len(draws) > 0
