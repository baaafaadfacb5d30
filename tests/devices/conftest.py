import os

import pytest

from airflow_provider_rayxla.devices.base import Group, Worker


@pytest.fixture
def make_group():
    """`nodes` has a list per node, which has the accelerator ids of each worker on that node."""

    def make(resource, nodes, hosts=None, **fields):
        workers = []
        for node_rank, node in enumerate(nodes):
            host = hosts[node_rank] if hosts else f"node-{node_rank}"
            for local_rank, ids in enumerate(node):
                workers.append(Worker(len(workers), local_rank, node_rank, host, {resource: [str(n) for n in ids]}))
        fields.setdefault("devices_per_worker", len(nodes[0][0]) or 1)
        return Group(tuple(workers), ports=(7000, 7001, 7002), run_id="run", **fields)

    return make


@pytest.fixture
def variables(monkeypatch):
    """A stand-in for `os.environ`. What is put in it reaches no native library and no child process."""
    stand_in = dict(os.environ)
    monkeypatch.setattr(os, "environ", stand_in)
    return stand_in
