import pytest
import torch

from tests.strategies import mesh_hosts
from tests.support.ranks import RankError


@pytest.fixture
def hosts(groups):
    return groups("fsdp-2-workers-of-2")[1]


def test_hosts_that_were_seeded_apart_run_the_same_graphs_on_rows_of_their_own(hosts):
    first, second = hosts.run(mesh_hosts.fit)

    assert first["graphs"] == second["graphs"]
    assert len(set(first["graphs"]) - {None}) > 1
    assert len({*first["seen"], *second["seen"]}) == 6
    assert first["shardings"] == [(4, True), (3, True)]


def test_hosts_that_validate_other_rows_are_refused(hosts):
    with pytest.raises(RankError, match="ReplicaError: The workers differ in the rows that they evaluate"):
        hosts.run(mesh_hosts.fit, same_validation=False)


def test_a_host_that_fails_runs_nothing_more_on_the_devices(hosts, tmp_path):
    with pytest.raises(RankError) as raised:
        hosts.run(mesh_hosts.fit, fails=True, folder=tmp_path)

    assert raised.value.errors[1]["type"] == "ZeroDivisionError"


def test_a_progress_bar_reads_no_value_on_its_host_alone(hosts):
    first, second = hosts.run(mesh_hosts.fit_with_a_bar)

    assert first == second
    assert first[1] == ["pending", "train_epoch", "train_step"]


def test_a_direct_collective_is_refused_since_a_tensor_is_global_already(hosts):
    with pytest.raises(RankError, match=r"ConfigurationError: torch\.distributed was given an XLA tensor"):
        hosts.run(mesh_hosts.all_reduce_directly)


def test_a_tensor_is_joined_exactly_from_the_pieces_of_all_hosts(hosts):
    for joined, value in hosts.run(mesh_hosts.gather_from_both_hosts):
        assert torch.equal(joined, value)


def test_fsdp_keeps_each_layers_rows_split_and_orders_its_gradients(groups):
    constraints, barriers = groups("fsdp-4-devices")[1].run(mesh_hosts.step_of_fsdp)[0]

    assert (constraints, barriers) == (6, 2)


def test_saving_a_split_model_compiles_nothing(groups, tmp_path):
    assert groups("fsdp-4-devices")[1].run(mesh_hosts.compilations_of_a_save, tmp_path / "model.ckpt") == [[0, 0]]
