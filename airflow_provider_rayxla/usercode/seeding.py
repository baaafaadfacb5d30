"""Running the user's code with known random numbers, without disturbing those of the program around it."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from airflow_provider_rayxla.upstream.random_generators import own_generators
from airflow_provider_rayxla.usercode.archived_code import PROCESS_LOCK


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within the block, this thread's draws from the global generators are those that follow `seed_everything`."""
    import numpy as np

    with PROCESS_LOCK, ExitStack() as undo:
        if threading.active_count() > 1:
            undo.enter_context(own_generators(seed))
        else:
            # Nobody else can draw meanwhile, so the real generators can be lent. That covers every way to reach them.
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            random.seed(seed)
            np.random.seed(seed)
            if torch := sys.modules.get("torch"):
                undo.callback(torch.set_rng_state, torch.get_rng_state())
                torch.default_generator.manual_seed(seed)
        yield
