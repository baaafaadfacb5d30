"""The manual against the code. The tutorial is run in test_examples.py."""

import ast
import re
from pathlib import Path

import pytest

from airflow_provider_rayxla.protocol import errors
from tools import reference
from tools.arguments import OPERATORS, own_arguments

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "airflow_provider_rayxla"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def sections(page):
    parts = re.split(r"^#+ (.*)\n", page.read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_operators_page_is_what_their_docstrings_say():
    assert reference.PAGE.read_text() == reference.page(), "Run `make docs`."


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.__name__)
def test_every_argument_is_a_template_field_as_that_page_says(operator):
    assert set(own_arguments(operator)) - set(operator.template_fields) <= {"deferrable", "poke_interval"}


def test_the_site_and_the_index_list_every_page():
    pages = {page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/*/*.md")}

    assert set(re.findall(r"docs/(\w+/[\w-]+\.md)", (ROOT / "mkdocs.yml").read_text())) == pages
    assert set(re.findall(r"\]\((\w+/[\w-]+\.md)\)", (ROOT / "docs" / "README.md").read_text())) == pages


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
    rows = re.findall(r"^\| (`.*?`) \| (yes|no) \|", (ROOT / "docs" / "reference" / "failures.md").read_text(), re.M)
    listed = {name: retried == "yes" for names, retried in rows for name in re.findall(r"\w+Error", names)}

    assert listed == {name: kind.retryable for name, kind in errors.RayXLAError._types.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in sections(target)]
