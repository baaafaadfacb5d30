"""The memory that the feed may count on."""

import pytest

from airflow_provider_rayxla.cluster.feed import mixing
from tests.support.data import write_files


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": "2000000\n"}),
        ("0::/pods/one", {"pods/one/memory.max": "max\n", "pods/memory.max": "2000000\n"}),
        ("0::/one", {"one/memory.max": "max\n", "one/memory.high": "2000000\n"}),
        ("4:memory:/\n1:cpu:/a", {"memory/memory.limit_in_bytes": "2000000", "memory/a/memory.limit_in_bytes": "9"}),
        ("4:memory:/docker/one\n1:cpu:/", {"memory/memory.limit_in_bytes": "2000000\n"}),
    ],
)
def test_a_containers_limit_counts_and_not_the_hosts_memory(tmp_path, own, limits):
    assert mixing._memory(tmp_path) > 1 << 30

    write_files(tmp_path, {"proc/self/cgroup": own, **{f"sys/fs/cgroup/{name}": text for name, text in limits.items()}})

    assert mixing._memory(tmp_path) == 2_000_000
