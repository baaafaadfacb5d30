import pytest

from airflow_provider_rayxla.cluster.train.progress import DataWait


@pytest.mark.parametrize(
    ("wait", "said"), [(0.01, []), (0.05, ["WARNING: Training waits for data 20% of the time. Do this."])]
)
def test_waiting_more_than_a_tenth_of_the_time_is_said_once_and_the_start_does_not_count(wait, said):
    now, lines = [0.0], []
    waiting = DataWait(lines.append, "Do this.", lambda: now[0])

    for batch in range(100):
        waiting.asking()
        now[0] += wait if batch else 60
        waiting.received()
        now[0] += 0.2

    assert lines == said


def test_a_slow_collate_is_named_with_the_argument_that_helps(trainings):
    result = trainings("cpu-1-worker")("models:Regression", collate="resumable:slowly")

    assert result["said"].count("waits for data") == 1 and "Raise collate_workers" in result["said"]
