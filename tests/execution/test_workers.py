"""What only a job with Ray Train workers shows. An error on one rank is in tests/operators/test_pipeline.py."""

import pytest

from airflow_provider_rayxla.local.ray import RayCluster
from tests.support.gated import jobs_of
from tests.support.tasks import Task
from tests.support.waiting import wait_for


@pytest.fixture
def train(airflow, store):
    def start(model, **arguments):
        data = {"store": store, "device": "cpu", "datamodule": "models:Points", "trainer_kwargs": {"max_epochs": 1}}
        return Task(airflow, "RayXLATrainOperator", model=f"models:{model}", **{**data, **arguments})

    return start


def live_actors(cluster, task):
    actors = cluster.api.get("/api/v0/actors", params={"detail": True, "limit": 10000}).json()["data"]["result"][
        "result"
    ]
    job = jobs_of(cluster, task)[0]["job_id"]
    return [a["class_name"] for a in actors if a["job_id"] == job and a["state"] == "ALIVE" and not a["is_detached"]]


def group_states(cluster, task):
    groups = cluster.api.get("/api/v0/placement_groups", params={"limit": 10000}).json()["data"]["result"]["result"]
    job = jobs_of(cluster, task)[0]["job_id"]
    return {group["state"] for group in groups if group["creator_job_id"] == job}


@pytest.mark.long
def test_a_hung_run_is_ended_and_names_the_rank_that_fell_behind(train):
    error = train("HangsOnRankOne", num_workers=2, stall_timeout=50, deferrable=True).error()

    assert error["type"] == "StallError"
    assert "Rank 1 fell behind, at step 2 in training_step (models.py:" in error["message"]


def test_marking_the_task_ends_its_workers_and_frees_their_resources(train, airflow, ray_cluster):
    task = train("HangsOnRankOne", num_workers=2, deferrable=True)
    wait_for(lambda: "RayTrainWorker" in (jobs_of(ray_cluster, task) and live_actors(ray_cluster, task)), "the workers")

    wait_for(lambda: (task.xcom("rayxla_progress") or {}).get("phase") == "training", "the first steps")
    assert "DatasetManager" not in live_actors(ray_cluster, task), "Ray has renamed a callback that we leave out"
    assert "CREATED" in group_states(ray_cluster, task)

    airflow.mark(*task.key, "failed")

    wait_for(lambda: "has stopped" in task.log(), "the stop to be confirmed")
    assert live_actors(ray_cluster, task) == []
    wait_for(lambda: group_states(ray_cluster, task) == {"REMOVED"}, "the workers' resources to be freed")


def test_mistakes_are_caught_before_training_and_not_retried(train):
    missing = train("Regression", retried=True, datamodule="modles:Points")
    keyword = train("Regression", retried=True, model_kwargs={"hiden": 3})

    assert "Did you mean 'models'" in missing.error()["message"]
    assert "takes no keyword 'hiden' (model_kwargs). Did you mean 'hidden'" in keyword.error()["message"]
    assert [task.instance["try_number"] for task in (missing, keyword)] == [1, 1]


@pytest.mark.long
def test_a_worker_killed_for_memory_is_called_that(train, airflow, s3, tmp_path):
    import psutil

    memory = psutil.virtual_memory()
    # Ray's own memory monitor does the killing, a few gigabytes above what the machine uses now.
    limit = {"RAY_memory_usage_threshold": str((memory.total - memory.available + 6e9) / memory.total)}
    with RayCluster(tmp_path, env={**s3.credentials_env, **limit}) as cluster:
        airflow.add_connection("small", conn_type="ray", host=cluster.url, password=cluster.token)

        error = train("EatsMemory", ray_conn_id="small", max_failures=0).error()

    assert (error["type"], error["rank"]) == ("OutOfMemoryError", 0), error
