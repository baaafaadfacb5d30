import json
import re
import subprocess
import sys

import airflow_provider_rayxla
from tools.arguments import OPERATORS, own_arguments


def test_importing_every_operator_imports_no_ml_library():
    script = "from airflow_provider_rayxla import *; import json, sys; print(json.dumps(list(sys.modules)))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    loaded = set(json.loads(output.splitlines()[-1]))

    assert "airflow_provider_rayxla.operators.train" in loaded
    assert not loaded & {"ray", "torch", "lightning", "pyarrow", "pandas", "boto3"}


def test_parsing_a_dag_imports_nothing_that_only_a_running_task_needs():
    names = ", ".join(name for name in airflow_provider_rayxla.__all__ if name.endswith(("Operator", "Sensor")))
    script = f"from airflow_provider_rayxla import {names}; import sys; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    packages = set(re.findall(r"airflow_provider_rayxla\.(\w+)", output))

    assert "operators" in packages
    assert not packages & {"store", "data", "jobs", "checkpoints", "devices", "tracking", "pruning", "kuberay"}


def test_every_lazy_export_is_public():
    names = airflow_provider_rayxla.__all__

    assert [getattr(airflow_provider_rayxla, name).__name__ for name in names] == names
    assert not hasattr(airflow_provider_rayxla, "nope")


def test_every_argument_that_can_be_a_dict_renders_as_json():
    for operator in OPERATORS:
        dicts = {name for name, p in own_arguments(operator).items() if re.search("Mapping|dict", str(p.annotation))}

        assert {name for name in dicts if operator.template_fields_renderers.get(name) != "json"} == set(), operator


def test_airflow_lists_the_provider():
    command = [sys.executable, "-m", "airflow", "providers", "list", "--output", "json"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "airflow-provider-rayxla" in [entry["package_name"] for entry in json.loads(output.splitlines()[-1])]


def test_the_ui_has_a_form_for_ray_connections(airflow):
    forms = airflow.api.get(f"{airflow.url}/ui/connections/hook_meta").raise_for_status().json()
    form = next(form for form in forms if form["connection_type"] == "ray")

    assert form["standard_fields"]["host"]["title"] == "Dashboard URL"
    assert form["standard_fields"]["login"]["hidden"]
    assert set(form["extra_fields"]) == {"verify", "public_url", "headers"}
