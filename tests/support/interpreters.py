"""Python environments that lack some of our packages, made in a moment out of links."""

import shutil
import subprocess
import sysconfig
import venv
from fnmatch import fnmatch
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
# Where the Makefile installs tests/libraries.txt.
LIBRARIES = ROOT / ".tools" / "libraries"
AIRFLOW = ("airflow*", "apache_airflow*")
THIS_PACKAGE = ("*airflow_provider_rayxla*",)
# Lightning and torch import these wherever they are installed, which costs each worker a second.
NOT_IN_THE_DEMO_EXTRA = ("scikit*", "scipy*", "sklearn*", "transformers*")
UNUSED_BUT_IMPORTED = (*NOT_IN_THE_DEMO_EXTRA, "triton*")


def python_without(folder, *patterns):
    """Return an interpreter that has all of this one's site-packages but the entries matching `patterns`."""
    venv.create(folder, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(fnmatch(entry.name, pattern) for pattern in patterns):
            (site_packages / entry.name).symlink_to(entry)
    # Collecting garbage less often saves a fifth of the time that importing torch takes.
    (site_packages / "quick_imports.pth").write_text("import gc; gc.set_threshold(50_000)\n")
    return Path(folder, "bin", "python")


def python_with_wheel(folder, *patterns):
    """As `python_without`, but with this package as its wheel has it, and no path to the checkout."""
    python = python_without(folder, *THIS_PACKAGE, *patterns)
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    shutil.unpack_archive(wheel, sysconfig.get_path("purelib", "venv", {"base": folder}), "zip")
    where = [python, "-c", "import airflow_provider_rayxla as package; print(package.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(folder))
    return python
