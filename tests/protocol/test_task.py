import re
from dataclasses import replace

from airflow_provider_rayxla.protocol.task import TaskRef


def test_a_name_is_short_plain_and_never_made_twice():
    task, odd = TaskRef("d", "r", "t"), TaskRef("données." * 30, "manual__2026-01-01T00:00:00+00:00 $(x)", "t")

    assert re.fullmatch(r"[\w-]{20,80}", odd.new_name(), re.ASCII)
    assert task.new_name() != task.new_name()
    variants = [task, *(replace(task, **{key: 2}) for key in ("run_id", "map_index", "try_number"))]
    assert len({variant.new_name().rpartition("-")[0] for variant in variants}) == 4
