import pytest

from airflow_provider_rayxla.cluster.runtime.workers import describe_stall


def at(ticks, exchanges, where):
    return {"ticks": ticks, "exchanges": exchanges, "step": 2, "where": where}


@pytest.mark.parametrize(
    ("positions", "text"),
    [
        ([], ""),
        ([at(5, 3, "backward"), at(4, 3, "load")], "Rank 1 fell behind, at step 2 in load."),
        ([at(5, 3, "all_reduce"), at(5, 2, "training_step")], "Rank 1 fell behind, at step 2 in training_step."),
        ([at(5, 3, "load"), at(5, 3, "save")], "All ranks are at step 2: rank 0 in load, rank 1 in save."),
    ],
)
def test_a_stall_names_the_rank_that_the_others_wait_for(positions, text):
    assert describe_stall(dict(enumerate(positions))) == text
