import json
import random
from dataclasses import asdict
from itertools import pairwise

import pytest

from airflow_provider_rayxla.protocol.checkpoint import Saved
from airflow_provider_rayxla.store.models.curves import Curves


def test_a_million_steps_are_thinned_as_they_come_and_keep_their_spikes():
    chance, curves = random.Random(0), Curves()
    spikes = {17: 50.0, 123_456: -9.0, 500_001: None, 999_998: 7.0}

    for start in range(1, 1_000_001, 2000):
        curves.extend("loss", [(step, spikes.get(step, chance.random())) for step in range(start, start + 2000)])
        points = curves.bounded()["loss"]

    assert len(points) <= 600 and (points[0][0], points[-1][0]) == (1, 1_000_000)
    assert spikes.items() <= dict(points).items()
    assert max(later[0] - earlier[0] for earlier, later in pairwise(points)) < 20_000


@pytest.mark.parametrize("metrics", [1, 4, 200])
def test_the_largest_progress_stays_under_100_kb(metrics):
    chance, curves = random.Random(0), Curves()
    for name in [*(f"{'a long name ' * 20}{index}" for index in range(metrics - 1)), "loss"]:
        curves.extend(name, [(step, -chance.random() * 1e-10) for step in range(10**9, 10**9 + 2000)])
    saved = asdict(Saved(f"s3://{'long/' * 60}.ckpt", 10**9, 1000, chance.random(), True))
    rest = {"checkpoints": [saved] * 21, "marks": {kind: [10**9] * 100 for kind in ("checkpoints", "resumes")}}

    kept = curves.bounded()

    assert len(json.dumps({"curves": kept, **rest})) < 95_000
    assert "loss" in kept and len(kept) + len(curves.omitted) == metrics


def test_a_resumed_curve_drops_the_work_that_was_lost():
    curves = Curves({"loss": [[1, 3.0], [2, 2.0], [3, 9.0]]}, until=2)

    curves.extend("loss", [(3, 1.0)])

    assert curves.bounded() == {"loss": [(1, 3.0), (2, 2.0), (3, 1.0)]}
