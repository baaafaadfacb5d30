"""Seeding the host's random generators."""

import random

import numpy as np
import torch


def seed_host(seed: int) -> None:
    """Seed Python's, NumPy's and PyTorch's generators. Unlike `torch.manual_seed`, this leaves a GPU's alone."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
