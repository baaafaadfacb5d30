"""The key covers all that can change a row, and nothing else."""

import pytest

from airflow_provider_rayxla.errors import ConfigurationError
from tests.support.data import points, write_files

CODE = {
    "features.py": "from lib import scale\ndef encode(f, by=1):\n    return f.assign(y=scale.up(f.y) * by)\n",
    "lib/__init__.py": "",
    "lib/scale.py": "from .limits import FACTOR\ndef up(values):\n    return values * FACTOR\n",
    "lib/limits.py": "FACTOR = int(open('factor.txt').read())\n",
    "lib/unused.py": "",
    "plugin.py": "",
    "factor.txt": "2",
    "model.py": "import features\n",
}
FITTING = """
import numpy as np
def fit(rows, digits=6):
    frame = rows.to_pandas()
    return {"mean": round(frame.y.mean(), digits), "ids": np.sort(frame.id.to_numpy())[: 10**6 * (digits > 0)]}
def centre(frame, state):
    return frame.assign(y=frame.y - state["mean"])
"""


@pytest.fixture
def given(preprocess, raw, tmp_path):
    raw("a.csv", points(20))
    write_files(tmp_path / "code", CODE)
    preprocess.defaults.update(source=raw.prefix, transform="features:encode")
    return preprocess


@pytest.mark.parametrize("name", ["features.py", "lib/__init__.py", "lib/scale.py", "lib/limits.py", "factor.txt"])
def test_editing_what_the_transform_uses_is_a_miss_that_names_the_file(given, tmp_path, name):
    given()
    write_files(tmp_path / "code", {name: CODE[name] + "\n"})

    assert given()["cache"] == "miss"
    assert f"the code of transform ({name})" in given.log


@pytest.mark.parametrize(
    "change",
    [
        {"transform_kwargs": {"by": 3}},
        {"imports": ["plugin"]},
        {"format": "csv"},
        {"read_options": {"delimiter": ","}},
        {"splits": {"train": 0.9, "val": 0.1}},
        {"runtime_env": {"pip": ["six"]}},
        {"runtime_env": {"env_vars": {"MODE": "b"}}},
        {"cache_version": 2},
        {"refresh": True},
    ],
    ids=str,
)
def test_changing_an_argument_that_can_change_a_row_is_a_miss_that_names_it(given, change):
    given()

    assert given(**change)["cache"] == "miss"
    assert next(iter(change)) in given.log


def test_what_cannot_change_a_row_is_a_hit_also_for_another_task(given, tmp_path):
    first = given()
    write_files(tmp_path / "code", {"model.py": "# another model", "lib/unused.py": "x = 1"})

    again = given(task_id="other", poll_interval=3, deferrable=True, ray_conn_id="elsewhere", retries=5)

    assert (again["cache"], again["job"], again["dataset_uri"]) == ("hit", False, first["dataset_uri"])
    assert given.frame(again).y.tolist() == pytest.approx((points(20).y * 2).tolist())


def test_code_with_dynamic_imports_depends_on_all_of_working_dir(given, tmp_path):
    write_files(tmp_path / "code", {"lib/__init__.py": "import importlib\nimportlib.import_module('plugin')"})
    given()
    write_files(tmp_path / "code", {"plugin.py": "x = 1"})

    assert given()["cache"] == "miss"


def test_a_transform_outside_working_dir_needs_cache_version(given):
    with pytest.raises(ConfigurationError, match="pass cache_version"):
        given(transform="copy:copy")

    assert given(transform="copy:copy", cache_version=1)["rows_by_split"] == {"train": 20}


def test_after_a_refresh_no_dataset_gets_the_old_rows(given, raw, tmp_path):
    outside = write_files(tmp_path, {"outside.txt": "2"}) / "outside.txt"
    write_files(tmp_path / "code", {"lib/limits.py": f"FACTOR = int(open({str(outside)!r}).read())"})
    raw("b.csv", points(5, first_id=20))
    given(source=f"{raw.prefix}/a.csv")
    old = given()
    outside.write_text("10")

    given(refresh=True)

    assert given.frame(given(source=f"{raw.prefix}/a.csv")).y.tolist() == pytest.approx((points(20).y * 10).tolist())
    assert given.frame(old).y[0] == pytest.approx(points(20).y[0] * 2)


@pytest.fixture
def fitting(preprocess, raw, tmp_path):
    raw("a.csv", points(200))
    write_files(tmp_path / "code", {"f.py": FITTING})
    preprocess.defaults.update(source=raw.prefix, fit="f:fit", transform="f:centre", splits={"train": 0.5, "val": 0.5})
    return preprocess


def test_fit_sees_training_rows_only(fitting):
    result = fitting()

    assert fitting.open(result).state["ids"].tolist() == fitting.frame(result).id.tolist()
    assert fitting.frame(result).y.mean() == pytest.approx(0, abs=1e-5)
    assert fitting()["cache"] == "hit"


def test_a_refit_that_changes_the_state_redoes_everything_and_state_from_avoids_it(fitting, raw, capsys):
    first = fitting()
    raw("b.csv", points(50, seed=1, first_id=200))

    pinned = fitting(state_from=first)
    refitted = fitting()

    assert (pinned["files_processed"], pinned["state_uri"]) == (1, first["state_uri"])
    assert refitted["files_processed"] == 2 and refitted["state_uri"] != first["state_uri"]
    assert "every file is processed again. state_from=" in capsys.readouterr().out


def test_a_refit_that_gives_the_same_state_reuses_everything(fitting, raw):
    fitting(fit_kwargs={"digits": -1})
    raw("b.csv", points(50, seed=1, first_id=200))

    assert fitting(fit_kwargs={"digits": -1})["files_reused"] == 1
    assert fitting(fit_kwargs={"digits": 3})["cache"] == "miss"
    assert "fit_kwargs" in fitting.log


def test_the_order_of_keys_inside_an_argument_is_part_of_the_key(preprocess, raw, tmp_path):
    write_files(tmp_path / "code", {"t.py": "def pick(frame, scale):\n    return {'x': frame[list(scale)].to_numpy()}"})
    options = {"source": raw("a.csv", points(3)), "transform": "t:pick"}
    preprocess(**options, transform_kwargs={"scale": {"a": 1, "b": 2}})

    assert preprocess(**options, transform_kwargs={"scale": {"b": 2, "a": 1}})["cache"] == "miss"
    assert "transform_kwargs" in preprocess.log


def test_losing_a_refreshed_shard_does_not_bring_back_the_rows_from_before(given, tmp_path):
    outside = write_files(tmp_path, {"outside.txt": "2"}) / "outside.txt"
    write_files(tmp_path / "code", {"lib/limits.py": f"FACTOR = int(open({str(outside)!r}).read())"})
    given()
    outside.write_text("10")
    given.storage.delete(given.open(given(refresh=True)).files())

    assert given.frame(given()).y[0] == pytest.approx(points(20).y[0] * 10)
    assert given()["cache"] == "hit"
