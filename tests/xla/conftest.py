import pytest

from tests.support.ranks import Ranks

SHAPES = {
    "ddp-2-workers": ("ddp", 2, 1),
    "fsdp-4-devices": ("fsdp", 1, 4),
    "ddp-1-worker": ("ddp", 1, 1),
    "ddp-4-devices": ("ddp", 1, 4),
    "ddp-2-workers-of-2": ("ddp", 2, 2),
    "fsdp-2-workers-of-2": ("fsdp", 2, 2),
}


@pytest.fixture(scope="package")
def groups():
    """`groups(shape)` gives the strategy's name and the ranks. They start on first use and serve every test."""
    started = {}

    def get(shape):
        strategy, world, devices = SHAPES[shape]
        return strategy, started.setdefault((world, devices), Ranks("xla-cpu", world, devices))

    yield get
    for ranks in started.values():
        ranks.stop()
