"""DAGs in a zip file, and environments that Ray builds otherwise than by pip."""

import zipfile

import pytest
from airflow.dag_processing.dagbag import DagBag

from airflow_provider_rayxla import RayJobOperator
from airflow_provider_rayxla.errors import ConfigurationError
from tests.support.clock import Clock
from tests.support.simulation import SimulatedTask

DAG = """
from airflow.sdk import DAG, task

with DAG("zipped"):
    @task.ray(working_dir="code")
    def answer():
        return 42

    answer()
"""


@pytest.fixture
def task(tmp_path, monkeypatch):
    task = SimulatedTask(Clock(), tmp_path, monkeypatch, deferrable=False)
    task.jobs_take(1)
    return task


def test_a_zipped_dag_sends_its_function_and_the_working_dir_beside_it(task, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with zipfile.ZipFile(tmp_path / "dags.zip", "w") as archive:
        archive.writestr("zipped.py", DAG)
        archive.writestr("code/model.py", "WIDTH = 3")
    dag = DagBag(str(tmp_path / "dags.zip")).dags["zipped"]
    task.dag_file = dag.fileloc

    spec = task.files(task.run(python_callable=dag.tasks[0].python_callable, working_dir="code")).spec()

    assert zipfile.ZipFile(spec.code_uri).read("model.py") == b"WIDTH = 3"
    assert "return 42" in str(spec.params)


@pytest.mark.parametrize("runtime_env", [{"image_uri": "registry/image"}, {"container": {"image": "registry/image"}}])
def test_an_image_is_refused_with_the_cause_unless_the_job_brings_no_code(task, runtime_env):
    with pytest.raises(ConfigurationError, match=f"has {next(iter(runtime_env))}, with which Ray accepts no upload"):
        task.run(runtime_env=runtime_env)
    assert task.dashboard.jobs == {}

    task.run(RayJobOperator, entrypoint="true", runtime_env=runtime_env)

    assert runtime_env.items() <= next(iter(task.dashboard.jobs.values())).request["runtime_env"].items()


@pytest.mark.parametrize(("given", "sent"), [("env.yml", {"dependencies": ["boto3"]}), ("training", "training")])
def test_a_conda_file_is_read_here_since_the_head_does_not_have_it(task, tmp_path, given, sent):
    (tmp_path / "env.yml").write_text("dependencies: [boto3]")

    job_id = task.run(runtime_env={"conda": given})

    assert task.dashboard.jobs[job_id].request["runtime_env"]["conda"] == sent
