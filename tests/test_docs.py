"""The manual against the code. The tutorial is run in test_examples.py."""

import ast
import re
from datetime import timedelta
from pathlib import Path

import pytest

from airflow_provider_rayxla.operators.base import BaseRayOperator
from airflow_provider_rayxla.operators.job import BaseEntrypointOperator
from airflow_provider_rayxla.operators.mlflow import UsesMlflow
from airflow_provider_rayxla.operators.store_base import BaseDeviceOperator, BaseStoreJobOperator, UsesStore
from airflow_provider_rayxla.protocol import errors
from tests.support.arguments import OPERATORS, own_arguments

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "airflow_provider_rayxla"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SHARED = {
    "All that run a job": BaseRayOperator,
    "All that use the store": UsesStore,
    "All that use the store and run a job": BaseStoreJobOperator,
    "Train, evaluate and predict": BaseDeviceOperator,
    "Train, evaluate, promote and roll back": UsesMlflow,
}


def sections(page):
    parts = re.split(r"^#+ (.*)\n", page.read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


REFERENCE = sections(ROOT / "docs" / "operators.md")


def as_written(default):
    if isinstance(default, timedelta):
        minutes = default.total_seconds() / 60
        return f"{minutes:g} minutes" if minutes <= 60 else f"{minutes / 60:g} hours"
    return f"`{default}`"


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.__name__)
def test_the_reference_has_exactly_the_operators_arguments_and_defaults(operator):
    title = f"`{getattr(operator, 'custom_operator_name', operator.__name__)}`"
    titles = [title, *(name for name, base in SHARED.items() if issubclass(operator, base))]
    if issubclass(operator, BaseEntrypointOperator):
        titles.append("`RayJobOperator` and `@task.ray`")
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|", "".join(REFERENCE[name] for name in titles), re.M)
    arguments = own_arguments(operator)

    assert {name: default.strip() for name, default in rows} == {
        name: "required" if parameter.default is parameter.empty else as_written(parameter.default)
        for name, parameter in arguments.items()
    }
    assert set(arguments) - set(operator.template_fields) <= {"deferrable", "poke_interval"}


def test_the_reference_has_no_blank_cell():
    rows = [line for text in REFERENCE.values() for line in text.splitlines() if line.startswith("|")]

    assert rows
    assert [row for row in rows if not re.fullmatch(r"(\| *[^|\s][^|]*){3}\|", row)] == []


def test_the_examples_pass_only_arguments_that_the_operators_have():
    known = {operator.__name__: {"task_id", "retries", *own_arguments(operator)} for operator in OPERATORS}
    examples = [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]
    calls = [node for code in examples for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    passed = {(ast.unparse(call.func).split(".")[-1], keyword.arg) for call in calls for keyword in call.keywords}

    assert ("RayXLATrainOperator", "model") in passed
    assert {(name, argument) for name, argument in passed if name in known and argument not in known[name]} == set()


def test_the_contributors_map_has_every_package_and_no_path_that_is_gone():
    named = set(re.findall(r"`([\w/.]+(?:/|\.py|\.md))`", (ROOT / "CONTRIBUTING.md").read_text()))
    packages = {f"{file.parent.relative_to(PACKAGE).as_posix()}/" for file in PACKAGE.glob("*/**/__init__.py")}

    assert packages - named == set()
    assert [path for path in named if not ((PACKAGE / path).exists() or (ROOT / path).exists())] == []


def test_the_page_for_those_on_call_has_every_error_and_whether_it_is_retried():
    rows = re.findall(r"^\| (`.*?`) \| (yes|no) \|", (ROOT / "docs" / "on-call.md").read_text(), re.M)
    listed = {name: retried == "yes" for names, retried in rows for name in re.findall(r"\w+Error", names)}

    assert listed == {name: kind.retryable for name, kind in errors.RayXLAError._types.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in sections(target)]
