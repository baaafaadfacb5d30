"""What may hold secrets stays out of the code that is stored."""

import pytest

from airflow_provider_rayxla.jobs.packaging.working_dir import list_code
from tests.support.data import write_files

FOR_SECRETS = [".env", ".env.production", ".envrc", ".netrc", "conf/prod.env", ".aws/credentials", ".envs/.prod/db"]


def listed(root, names, rules, folder="dags/code", **options):
    """The listing of a folder with these empty files, in a repository with these other files."""
    write_files(root / folder, dict.fromkeys(names, ""))
    if ".git" not in rules:
        (root / ".git").mkdir()
    return list_code(write_files(root, rules) / folder, **options)


def test_files_for_secrets_are_left_out_and_named(tmp_path):
    kept = [".env.example", "env.py", "envs/grid.py", "model.py"]

    code = listed(tmp_path, kept + FOR_SECRETS, {})

    assert (sorted(code.files), sorted(code.left_out)) == (kept, sorted(FOR_SECRETS))


@pytest.mark.parametrize(
    ("file", "lines", "back"),
    [
        (".rayignore", "!.env", [".env"]),
        (".rayignore", "!conf/*.env\n!.aws/", [".aws/credentials", "conf/prod.env"]),
        (".rayignore", "!conf/\n!conf/**", []),
        (".gitignore", "!.env", []),
    ],
)
def test_a_file_for_secrets_comes_back_only_if_rayignore_names_it(tmp_path, file, lines, back):
    assert sorted(listed(tmp_path, FOR_SECRETS, {f"dags/code/{file}": lines}).files) == back


def test_the_repositorys_rules_above_the_folder_hold_as_in_git(tmp_path):
    kept = ["model.py", "ours.key", "pkg/local.yaml", "public.key", "top.txt"]
    dropped = ["a.key", "local.yaml", "mine.txt", "pkg/b.key"]
    rules = {
        ".gitignore": "*.key\n/top.txt\n/dags/code/local.yaml\nprivate/\n",
        "dags/.gitignore": "!public.key\n",
        "dags/code/.gitignore": "!ours.key\n!*.py\n",
        ".git/info/exclude": "mine.txt\n",
    }
    write_files(tmp_path, {".gitignore": "model.py\n"})

    code = listed(tmp_path / "repository", [*kept, *dropped, "private/a.py", "private/b/c"], rules)

    assert (sorted(code.files), code.left_out) == (kept, [*dropped, "private/"])


def test_outside_a_repository_no_file_above_the_folder_counts(tmp_path):
    write_files(tmp_path, {".gitignore": "*.key", "code/a.key": ""})

    assert list(list_code(tmp_path / "code").files) == ["a.key"]


def test_a_worktree_has_its_own_gitignore_and_the_main_repositorys_excludes(tmp_path):
    write_files(tmp_path / "main/.git", {"info/exclude": "mine.txt", "worktrees/w/commondir": "../..\n"})
    rules = {".git": "gitdir: ../main/.git/worktrees/w\n", ".gitignore": "*.key"}

    assert list(listed(tmp_path / "w", ["a.key", "mine.txt", "model.py"], rules).files) == ["model.py"]


@pytest.mark.parametrize("lines", ["dags/", "/dags/code", "dags/code/*", "dags/**", "*", "/*\n!/dags", "*\n!*/\n!*.py"])
def test_a_folder_that_is_itself_ignored_keeps_its_code_and_loses_its_secrets(tmp_path, lines):
    rules = {".gitignore": f"{lines}\n*.key\n"}

    assert sorted(listed(tmp_path, ["a.key", "model.py", "pkg/a.py"], rules).files) == ["model.py", "pkg/a.py"]


@pytest.mark.parametrize("place", ["", "dags/code/"])
@pytest.mark.parametrize(
    ("line", "back"),
    [
        ("!a.key", ["a.key"]),
        ("!data/", ["data/deep/words.txt", "data/other"]),
        ("!data/deep/words.txt", ["data/deep/words.txt"]),
        ("!/data/deep/", ["data/deep/words.txt"]),
    ],
)
def test_rayignore_brings_back_what_gitignore_excludes_even_inside_a_folder(tmp_path, place, line, back):
    rules = {f"{place}.gitignore": "*.key\ndata/\n", "dags/code/.rayignore": line}

    assert sorted(listed(tmp_path, ["a.key", "data/deep/words.txt", "data/other"], rules).files) == back


def test_an_installers_file_with_a_token_is_set_apart_and_a_list_of_links_is_not(tmp_path):
    url = "https://me:canary@packages.example/simple"
    with_tokens = {
        "base.in": f"six\n--extra-index-url {url}",
        "deps/gpu.txt": "lib @ git+https://canary@git.example/lib",
        "environment.yml": f"channels:\n  - {url}",
        "pyproject.toml": f'url = "{url}"',
    }
    plain = {"links.txt": url, "requirements.txt": "-i https://me:${TOKEN}@packages.example/simple"}

    code = list_code(write_files(tmp_path, with_tokens | plain))

    assert (list(code.files), list(code.with_tokens)) == (list(plain), list(with_tokens))


def test_code_that_is_not_stored_keeps_all_of_them(tmp_path):
    rules = {".gitignore": "*.key", "dags/code/requirements.txt": "-i https://me:canary@packages.example"}

    code = listed(tmp_path, [".env", "a.key"], rules, for_store=False)

    assert sorted(code.files) == [".env", "a.key", "requirements.txt"]
