import io
import os
import re
import zipfile
from pathlib import Path

import pytest

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.jobs.address import Dashboard
from airflow_provider_rayxla.jobs.client import JobsClient
from airflow_provider_rayxla.jobs.packaging.archives import Archive, cluster_side
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.jobs.packaging.function_source import source_of
from airflow_provider_rayxla.jobs.packaging.working_dir import list_code
from airflow_provider_rayxla.planning.arguments import as_reference
from tests.support.data import write_files
from tests.support.proxy import Proxy
from tests.user_code import models


def test_what_is_not_code_is_left_out(tmp_path):
    kept = ["model.py", "data/keep.bin", "pkg/a.py", "with space é.txt"]
    dropped = [
        ".git/HEAD",
        "env/pyvenv.cfg",
        "env/x.py",
        "__pycache__/m.pyc",
        ".mypy_cache/x",
        "data/big.bin",
        "pkg/secret.py",
        "logs/a",
    ]
    rules = {".gitignore": "*.bin\n!keep.bin\n", ".rayignore": "logs/\r\n", "pkg/.gitignore": "/secret.py\n"}
    write_files(tmp_path, {**dict.fromkeys([*kept, *dropped], ""), **rules})
    (tmp_path / "pkg" / "loop").symlink_to(tmp_path)

    assert sorted(list_code(tmp_path).files) == sorted(kept)


def test_an_archive_depends_on_content_alone(tmp_path):
    one, other = (write_files(tmp_path / name, {"a.py": "1", "b/c.py": "2"}) for name in "xy")
    os.utime(other / "a.py", (0, 0))
    before = Archive.of(list_code(one).files)

    assert Archive.of(list_code(other).files) == before
    (other / "a.py").write_text("3")
    assert Archive.of(list_code(other).files).package_uri != before.package_uri


def test_an_archive_is_uploaded_once(ray_cluster, tmp_path):
    archive = Archive.of(list_code(write_files(tmp_path, {"a.py": str(tmp_path)})).files)
    with Proxy(ray_cluster.url) as proxy:
        for _ in range(2):
            JobsClient(Dashboard(proxy.url, ray_cluster.token)).ensure_package(archive)

    assert [request["method"] for request in proxy.requests] == ["GET", "PUT", "GET"]


def test_a_folder_that_is_too_large_is_refused_with_its_largest_paths(tmp_path):
    write_files(tmp_path, {"model.py": "", "weights/a.pt": ""})
    os.truncate(tmp_path / "weights/a.pt", 150_000_000)

    with pytest.raises(ConfigurationError, match=r"Largest: weights/ \(150.0 MB\)"):
        list_code(tmp_path)


def test_a_job_carries_none_of_the_airflow_side():
    names = zipfile.ZipFile(io.BytesIO(cluster_side().data)).namelist()

    assert "airflow_provider_rayxla/cluster/__main__.py" in names
    assert not [name for name in names if name.split("/")[1] in ("operators", "hooks", "jobs", "local")]


def test_a_job_carries_every_module_of_this_package_that_its_code_imports():
    archive = zipfile.ZipFile(io.BytesIO(cluster_side().data))
    carried = {name.split("/")[1].removesuffix(".py") for name in archive.namelist()}
    # The top-level files are left out, because they import Airflow's side lazily and only when Airflow is there.
    sources = [archive.read(name).decode() for name in archive.namelist() if name.count("/") > 1]
    imported = {name for source in sources for name in re.findall(r"from airflow_provider_rayxla\.(\w+)", source)}

    assert "checkpoints" in imported
    assert imported - carried == set()


def test_a_requirements_file_is_read_for_ray(tmp_path):
    write_files(tmp_path, {"code/requirements.txt": "# pins\nsix==1.16\n\n"})

    assert Environment.of(tmp_path, "code", {"pip": "requirements.txt"}).runtime_env == {"pip": ["six==1.16"]}


@pytest.fixture
def user_code():
    return Environment.of(Path(models.__file__).parent, ".", {})


def test_a_mistyped_attribute_is_caught_before_any_job_with_the_near_names(user_code):
    with pytest.raises(ConfigurationError, match=r"models\.py has no 'Regresion'. Did you mean 'Regression'"):
        user_code.locate("models:Regresion", "model", was_object=False)


def test_a_class_from_working_dir_is_named_as_the_cluster_will_import_it(user_code):
    assert user_code.locate(as_reference("model", models.Regression), "model", was_object=True) == "models:Regression"


@pytest.mark.parametrize("module", ["__main__", "unusual_prefix_0a1b_my_dag"])
def test_a_class_from_the_dag_file_or_main_is_refused(module):
    with pytest.raises(ConfigurationError, match="Move it to a module in working_dir"):
        as_reference("model", type("Model", (), {"__module__": module}))


def test_a_function_travels_without_decorators_or_annotations():
    @(lambda function: function)
    def greet(name: Path = "you") -> Path:
        return f"""hello
        # {name}"""

    namespace = {}
    exec(source_of(greet), namespace)

    assert namespace["greet"]() == greet()


def test_a_function_that_uses_names_from_around_it_is_refused():
    limit = 3

    def leaky():
        return [os.getpid() for _ in range(limit)]

    with pytest.raises(ConfigurationError, match="leaky uses limit, os from the DAG file"):
        source_of(leaky)
