"""The packages and environment variables that the user's code runs with, and which of them have changed since."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from airflow_provider_rayxla.protocol import secrets
from airflow_provider_rayxla.protocol.dataset import Packages
from airflow_provider_rayxla.protocol.proof import Dependencies
from airflow_provider_rayxla.protocol.secret_names import describes_the_machine, names_a_secret
from airflow_provider_rayxla.usercode import packages

# Loading a model and predicting with it imports these, whatever the user's code does.
_ALWAYS = ("python", "lightning", "numpy", "pandas", "pyarrow", "torch", "torchmetrics")
_VARIABLE = re.compile(rb"""(?:environ(?:\.get)?[\[(]|getenv\()\s*["'](\w+)["']""")


def of_packages(used: Packages) -> Dependencies:
    return Dependencies(used, packages.requirements(used))


def of_folder(folder: Path, modules: Iterable[str], variables: dict[str, str], scripts: Iterable[Path]) -> Dependencies:
    """For the code in `folder` that this process has imported. The other arguments name what is used too."""
    own = {entry.name.removesuffix(".py") for entry in folder.iterdir()}
    files = set(map(str, scripts))
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if file.startswith(f"{folder}/") or (name.partition(".")[0] in own and not packages.is_installed(file)):
            own.add(name.partition(".")[0])
            files.add(file)
    named = {module.partition(".")[0] for module in (*modules, *packages.named_in(files))} & sys.modules.keys()
    others = named - own - sys.stdlib_module_names - {"__main__", __name__.partition(".")[0]}
    used = packages.installed(sorted({*_ALWAYS, *others}))
    read: set[str] = set()
    for file in files:
        with suppress(OSError):
            read.update(name.decode() for name in _VARIABLE.findall(Path(file).read_bytes()))
    checksums = {name: _checksum(name) for name in sorted(read - variables.keys())} | variables
    return Dependencies(used, packages.requirements(used), checksums)


def _checksum(name: str) -> str:
    value = os.environ.get(name)
    if value is None:
        return secrets.UNSET
    may_be_secret = names_a_secret(name) or secrets.hide_in_text(value) != value
    return secrets.HIDDEN if may_be_secret else secrets.variable_checksum(name, value)


def _version(distribution: str) -> str | None:
    try:
        return packages.without_device(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None


def _change_of_variable(name: str, checksum: str) -> str | None:
    value = os.environ.get(name)
    if checksum == secrets.UNSET:
        return None if value is None else "was unset"
    if value is None:
        return "is unset"
    is_same = checksum.startswith(secrets.HIDDEN) or secrets.is_checksum_of(name, checksum, value)
    return None if is_same else "has another value"


def differences(recorded: Dependencies) -> list[str]:
    """A few words for each variable and package that is not as it was. No variable's value is shown."""
    variables = (name for name in recorded.variables if not describes_the_machine(name))
    changes = {name: _change_of_variable(name, recorded.variables[name]) for name in variables}
    found = [f"the variable {name} ({change})" for name, change in changes.items() if change]
    modules = packages.installed(recorded.packages)
    versions = {name: (then, modules.get(name)) for name, then in recorded.packages.items()}
    for name, then in recorded.requirements.items():
        versions.setdefault(name.replace("-", "_"), (then, _version(name)))
    return found + [f"{name} ({then}, now {now or 'absent'})" for name, (then, now) in versions.items() if then != now]
