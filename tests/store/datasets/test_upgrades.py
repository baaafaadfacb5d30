"""Rows that another version of a package, or of the readers, has made are never mixed with today's."""

import importlib
import sys

import pytest

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.store.datasets import parts
from airflow_provider_rayxla.usercode import packages
from tests.support.data import write_files

pytestmark = pytest.mark.directory_store

IMPORTS = {
    "at the top": "import scaling\ndef factor():\n    return scaling.FACTOR",
    "in a function": "def factor():\n    from scaling import FACTOR\n    return FACTOR",
    "by name": "import importlib\ndef factor():\n    return importlib.import_module('scal' + 'ing').FACTOR",
    "through another package": "import wrapper\ndef factor():\n    return wrapper.FACTOR",
}
STEPS = """
def scale(frame, state=None):
    return {"x": frame.a * (state or factor())}
def fit(rows):
    return factor()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(version)` puts the package `scaling`, whose FACTOR is that number, on the cluster."""
    site = write_files(tmp_path / "site", {"wrapper.py": "from scaling import FACTOR"})
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(packages, "_imported_by_user", set())

    def forget():
        for name in ("scaling", "wrapper"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def install(version, name="scaling", with_metadata=True):
        write_files(site, {f"{name}/__init__.py": f"FACTOR = {version}"})
        if with_metadata:
            about = {"METADATA": f"Name: {name}\nVersion: {version}.0", "RECORD": f"{name}/__init__.py,,"}
            write_files(site / f"{name}-0.dist-info", about)
        forget()

    yield install
    forget()


@pytest.mark.parametrize(("way", "with_metadata"), [*((way, True) for way in IMPORTS), ("at the top", False)])
def test_after_an_upgrade_every_row_is_of_the_new_version(preprocess, raw, install, tmp_path, way, with_metadata):
    write_files(tmp_path / "code", {"t.py": IMPORTS[way] + STEPS})
    days = [raw(f"{day}.csv", f"a\n{day}\n".encode()) for day in (1, 2, 3)]

    def run(count):
        result = preprocess(source=days[:count], transform="t:scale")
        return preprocess.frame(result).x.tolist(), result["files_processed"]

    install(10, with_metadata=with_metadata)
    assert run(1) == ([10], 1)
    install(20, with_metadata=with_metadata)
    assert run(2) == ([20, 40], 2)
    assert run(1) == ([20], 0)
    install(5, "unrelated")
    assert run(3) == ([20, 40, 60], 1)


def test_a_state_is_fitted_again_after_an_upgrade(preprocess, raw, install, tmp_path):
    write_files(tmp_path / "code", {"t.py": IMPORTS["in a function"] + STEPS})
    train, steps = raw("train.csv", b"a\n1\n"), {"fit": "t:fit", "transform": "t:scale"}
    install(10)
    preprocess(source={"train": train}, **steps)
    install(20)

    result = preprocess(source={"train": train, "val": raw("val.csv", b"a\n2\n")}, **steps)

    assert [preprocess.frame(result, split).x[0] for split in ("train", "val")] == [20, 40]


def test_nodes_with_different_versions_are_refused(preprocess, raw, install, tmp_path, monkeypatch):
    write_files(tmp_path / "code", {"t.py": IMPORTS["at the top"] + STEPS})
    nodes = iter([{"scaling": "1.0"}, {"scaling": "2.0"}])
    monkeypatch.setattr(packages.PackageUse, "so_far", lambda self: next(nodes))
    monkeypatch.setattr(parts, "_SMALLEST_BUILD", 1)
    install(1)

    with pytest.raises(ConfigurationError, match=r"different versions of scaling \(1.0 and 2.0\)"):
        preprocess(source=[raw(f"{day}.csv", b"a\n1\n") for day in (1, 2)], transform="t:scale")


def test_a_package_is_known_by_its_release_under_any_name():
    found = packages.installed(["yaml", "numpy", "no_such_package"])

    assert found == {name: importlib.import_module(name).__version__ for name in ("yaml", "numpy")}


def test_rows_that_an_earlier_reader_cached_are_read_again(preprocess, raw, store, monkeypatch):
    from airflow_provider_rayxla.data.sources import raw as reading

    source = raw("a.csv", b"ip\n10.100.200.250\n")
    with monkeypatch.context() as earlier:
        for module in list(sys.modules.values()):
            if getattr(module, "__name__", "").startswith("airflow_provider") and "READER_VERSION" in vars(module):
                earlier.setattr(module, "READER_VERSION", 1)
        read = reading.read_file
        misread = lambda *given, **more: (t.set_column(0, "ip", [[10100200250]]) for t in read(*given, **more))  # noqa: E731
        earlier.setattr(reading, "read_file", misread)
        old = preprocess(source=source)

    new = preprocess(source=source)

    assert [preprocess.frame(result).ip[0] for result in (old, new)] == [10100200250, "10.100.200.250"]
    assert preprocess(source=source)["cache"] == "hit"


def test_a_package_that_the_transform_finds_by_its_own_path_is_seen_to_change(preprocess, raw, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    finding = f"import sys\nsys.path.insert(0, '{tmp_path}/shared')\nimport in_house\nfactor = lambda: in_house.FACTOR"
    write_files(tmp_path / "code", {"t.py": finding + STEPS})
    days = [raw(f"{day}.csv", f"a\n{day}\n".encode()) for day in (1, 2)]

    for count, factor in ((1, 10), (2, 20)):
        write_files(tmp_path / "shared", {"in_house.py": f"FACTOR = {factor}"})
        result = preprocess(source=days[:count], transform="t:scale")
        del sys.modules["in_house"]

    assert preprocess.frame(result).x.tolist() == [20, 40]


@pytest.mark.parametrize(
    ("versions", "origin", "alike"),
    [
        (("2.9+cpu", "2.9+cu128"), {}, True),
        (("1.2+3.gabc", "1.2+7.gdef"), {}, False),
        (("0.1", "0.1"), {"direct_url.json": '{"vcs_info": {}}'}, False),
    ],
)
def test_only_builds_for_other_devices_count_as_the_same_code(install, tmp_path, versions, origin, alike):
    found = []
    for factor, version in enumerate(versions):
        install(factor)
        write_files(tmp_path / "site/scaling-0.dist-info", {"METADATA": f"Version: {version}", **origin})
        found.append(packages.installed(["scaling"]))

    assert (found[0] == found[1]) == alike
