"""The code and the runtime environment that a job is submitted with."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_provider_rayxla.jobs.packaging import import_graph
from airflow_provider_rayxla.jobs.packaging.archives import Archive, cluster_side
from airflow_provider_rayxla.jobs.packaging.working_dir import Code, list_code
from airflow_provider_rayxla.protocol.access import JobAccess
from airflow_provider_rayxla.protocol.codec import Json, digest, map_strings, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some
from airflow_provider_rayxla.protocol.job import JobSpec, Spec
from airflow_provider_rayxla.protocol.secret_names import names_a_setting
from airflow_provider_rayxla.protocol.secrets import (
    HIDDEN,
    LONGEST_TRIVIAL_VALUE,
    SECRET_NAMES_VARIABLE,
    SECRET_VALUES_VARIABLE,
    distinctive,
    find_secret,
    hide_in_urls,
    hide_values,
    is_flag,
    variable_checksum,
)
from airflow_provider_rayxla.protocol.task import Watch
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.root import Store

# Linux limits one argument and one variable to 128 KiB, and Ray passes the entrypoint and runtime_env as such.
_MOST_REQUEST_BYTES = 120_000

# A key in the stored runtime_env. It lists the files that were not stored because they contain tokens, each with a
# checksum that ignores those tokens.
FILES_WITH_TOKENS = "rayxla_files_with_tokens"

_RUN = "exec python -m airflow_provider_rayxla.cluster"
_JOB_VARIABLES = {
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    # Ray Train would move its workers out of working_dir, where relative paths in the user's code point.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    # How soon Ray Train sees that the workers have finished, or that one was lost. Its default is 2 s.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
}


@dataclass(frozen=True)
class Submission:
    request: Json
    archives: list[Archive]


def _named_file(value: str, folders: list[Path]) -> str:
    """Read a file that `runtime_env` names, as Ray's own client does. The REST API would look for it on the head."""
    for path in (folder / value for folder in folders):
        if path.is_file():
            return path.read_text("utf-8-sig")
    raise ConfigurationError(f"runtime_env names the file {value!r}, which is not in {' or '.join(map(str, folders))}.")


def _requirements(text: str) -> list[str]:
    return [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]


def _conda(given: Any, folders: list[Path]) -> Any:
    if not (isinstance(given, str) and given.endswith((".yml", ".yaml"))):
        return given
    import yaml

    try:
        return yaml.safe_load(_named_file(given, folders))
    except yaml.YAMLError as error:
        # Only the problem is reported, because the error's full text quotes the file, which may hold a token.
        problem = error.problem if isinstance(error, yaml.MarkedYAMLError) else type(error).__name__
        raise ConfigurationError(f"runtime_env['conda'] is {given}, which is not YAML: {problem}.") from None


def _checked(runtime_env: Json, folders: list[Path]) -> Json:
    checked = dict(runtime_env)
    for path in [checked.get("working_dir"), *checked.get("py_modules", [])]:
        if path is not None and "://" not in path:
            raise ConfigurationError(f"runtime_env names the local path {path!r}. Put local code in working_dir=.")
    for installer in ("pip", "uv"):
        if isinstance(checked.get(installer), str):
            checked[installer] = _requirements(_named_file(checked[installer], folders))
    if checked.get("conda"):
        checked["conda"] = _conda(checked["conda"], folders)
    if not isinstance(checked.get("env_vars", {}), dict):
        raise ConfigurationError("runtime_env['env_vars'] must be a dict of names and values.")
    if "env_vars" in checked:
        checked["env_vars"] = {name: str(value) for name, value in checked["env_vars"].items()}
    return checked


def _resource_fields(wants: Mapping[str, float]) -> Json:
    custom = dict(wants)
    return {
        "entrypoint_num_cpus": custom.pop("CPU", None),
        "entrypoint_num_gpus": custom.pop("GPU", None),
        "entrypoint_memory": int(custom.pop("memory", 0)) or None,
        "entrypoint_resources": custom or None,
    }


@dataclass(frozen=True)
class Secrets:
    """What Airflow knows about secrets."""

    # Whether a name is certainly that of a secret.
    is_name: Callable[[str], bool] = lambda name: False
    # Whether a name may be that of a secret.
    may_be_name: Callable[[str], bool] = lambda name: False
    # The values that are known to be secret.
    values: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass(frozen=True)
class Environment:
    """The user's code and `runtime_env` for one job."""

    # The folder from which relative paths start.
    base: Path
    # May contain secrets, so it is sent only to Ray. The store gets `for_store`.
    runtime_env: Json = field(default_factory=dict)
    # The files of `working_dir`, by relative name.
    files: Mapping[str, Path] = field(default_factory=dict)
    # An archive from the store, which is sent instead of `files`.
    stored: Archive | None = None
    # Installers' files with credentials in a URL. They may be sent to Ray, but are never stored.
    with_tokens: Mapping[str, Path] = field(default_factory=dict)
    # The files and folders that were left out because they may hold secrets.
    left_out: list[str] = field(default_factory=list)
    secrets: Secrets = field(default_factory=Secrets)

    @classmethod
    def of(
        cls,
        base: Path,
        working_dir: str | None,
        runtime_env: Json,
        secrets: Secrets | None = None,
        *,
        for_store: bool = True,
    ) -> Environment:
        runtime_env, folders, code = dict(runtime_env), [base], Code()
        excludes = runtime_env.pop("excludes", ())
        if working_dir is not None:
            if "working_dir" in runtime_env:
                raise ConfigurationError("working_dir is given twice: as an argument and in runtime_env. Keep one.")
            folders = [base / working_dir, base]
            code = list_code(folders[0], excludes, for_store=for_store)
        checked = _checked(runtime_env, folders)
        return cls(base, checked, code.files, None, code.with_tokens, code.left_out, secrets or Secrets())

    @property
    def installs_from_code(self) -> bool:
        """Whether Ray reads files of `working_dir` to install packages, as for `-r ${...}/requirements.txt`."""
        installers = json.dumps([self.runtime_env.get(name) for name in ("pip", "uv", "conda", "env_vars")])
        return "RAY_RUNTIME_ENV_CREATE_WORKING_DIR" in installers or "py_executable" in self.runtime_env

    @property
    def _for_installers(self) -> Mapping[str, Path]:
        return self.with_tokens if self.installs_from_code else {}

    @property
    def variables(self) -> Mapping[str, str]:
        return dict(self.runtime_env.get("env_vars", {}))

    def is_secret(self, name: str) -> bool:
        """Whether a variable is known to be a secret, by its name or its value.

        Cache keys ignore only such variables.
        """
        value = self.variables.get(name)
        if self.secrets.is_name(name):
            return not (value and is_flag(value))
        if value is None or names_a_setting(name):
            return False
        return value in self.secrets.values or value.strip() in self.secrets.values

    def _hide_secrets(self, text: str) -> str:
        public: str = hide_in_urls(text)
        found = [secret for secret in distinctive(self.secrets.values) if find_secret(public, "text", [secret])]
        return hide_values(public, found)

    def checksum(self, name: str) -> str:
        """What the store keeps of a variable. It starts with `HIDDEN` if it cannot be checked without Airflow."""
        if self.is_secret(name):
            return HIDDEN
        value = hide_in_urls(self.variables[name])
        # A secret may be only a part of the value, as in `host=db password=...`. The rest still goes into the checksum.
        rest = value if names_a_setting(name) else self._hide_secrets(value)
        return variable_checksum(name, value) if rest == value else HIDDEN + variable_checksum(name, rest)

    @cached_property
    def for_store(self) -> Json:
        """The `runtime_env` as it is written to the store: without variables, and with `HIDDEN` for each secret."""
        others = {key: value for key, value in self.runtime_env.items() if key != "env_vars"}
        public: Json = map_strings(others, self._hide_secrets)
        if texts := {name: path.read_text("utf-8", "replace") for name, path in self._for_installers.items()}:
            public[FILES_WITH_TOKENS] = {name: digest(self._hide_secrets(text)) for name, text in texts.items()}
        return public

    @cached_property
    def without_secrets(self) -> Json:
        """The `runtime_env` from which cache keys are made.

        A key is a fast hash, from which an undeclared secret could be guessed. So each variable is replaced by its slow
        checksum first.
        """
        if "env_vars" not in self.runtime_env:
            return self.for_store
        counted = {}
        for name, value in self.variables.items():
            is_trivial = len(value) <= LONGEST_TRIVIAL_VALUE and not self.is_secret(name)
            counted[name] = value if is_trivial else self.checksum(name)
        return {**self.for_store, "env_vars": counted}

    def notes(self) -> list[str]:
        """Log lines that say which files and variables are not stored."""
        secret = list(filter(self.is_secret, self.variables))
        notes = {
            "Left out of working_dir, by names that suggest secrets or by the repository's .gitignore: {}. "
            "To send and store one, add a line `!name` to a .rayignore file in working_dir.": self.left_out,
            "Not stored with the code, because of credentials in a URL: {}. "
            "To keep such a file, write ${{VARIABLE}} in their place.": list(self.with_tokens),
            "Known to be secrets: {}. Cached data and finished runs are reused whatever their values are.": secret,
        }
        return [note.format(name_some(names, 20)) for note, names in notes.items() if names]

    @cached_property
    def archive(self) -> Archive | None:
        return self.stored or (Archive.of(self.files) if self.files else None)

    def locate(self, reference: str, argument: str, was_object: bool) -> str:
        """Check a `module:attribute` reference, and return it as the cluster will import it.

        If the user passed an object, its module is named as Airflow imported it. The cluster imports from
        `working_dir`, so the packages above that folder are removed from the name.
        """
        module, _, attribute = reference.partition(":")
        parts = module.split(".")
        if was_object:
            for start in range(len(parts)):
                if import_graph.module_file(self.files, ".".join(parts[start:])):
                    reference = f"{'.'.join(parts[start:])}:{attribute}"
                    break
        import_graph.check_reference(self.files, reference, argument)
        return reference

    def _secrets_for_job(self, entrypoint: str, variables: Mapping[str, str]) -> dict[str, str]:
        """The variables that tell the job, and a trigger that watches it, what to keep out of their reports."""
        told = {}
        if names := sorted(name for name in variables if self.secrets.may_be_name(name) or self.is_secret(name)):
            told[SECRET_NAMES_VARIABLE] = "=".join(names)
        # In a shell command, a quote inside an argument is written as '"'"'.
        sent = [entrypoint, entrypoint.replace("'\"'\"'", "'")]
        sent += [value for name, value in self.variables.items() if not names_a_setting(name)]
        sent += [value for key, value in self.runtime_env.items() if key != "env_vars"]
        known = {secret for secret in self.secrets.values if find_secret(sent, "request", [secret])}
        known |= {value.strip() for name, value in self.variables.items() if self.is_secret(name)} - {""}
        if known:
            told[SECRET_VALUES_VARIABLE] = json.dumps(sorted(known))
        return told

    def _submission(
        self, entrypoint: str, watch: Watch, *, variables: Mapping[str, str], package: Archive | None
    ) -> Submission:
        runtime_env = dict(self.runtime_env)
        archives, code = [], self.archive
        if self._for_installers:
            code = (code or Archive.of({})).with_files(self._for_installers)
        if code:
            archives.append(code)
            runtime_env["working_dir"] = code.package_uri
        if package:
            archives.append(package)
            runtime_env["py_modules"] = [package.package_uri, *runtime_env.get("py_modules", [])]
        if archives and (images := runtime_env.keys() & {"image_uri", "container"}):
            raise ConfigurationError(
                f"runtime_env has {images.pop()}, with which Ray accepts no uploaded code, but this job needs "
                f"{'working_dir' if code else 'code of this package'}. Run the cluster itself on that image. "
                "Only a RayJobOperator without working_dir and execution_timeout can choose its own image."
            )
        # By default Ray merges log lines of different workers that differ only in their numbers, and shows just one.
        output = {"PYTHONUNBUFFERED": "1", "RAY_DEDUP_LOGS": "0"}
        runtime_env["env_vars"] = {**output, **variables, **self.variables}
        runtime_env["env_vars"] |= self._secrets_for_job(entrypoint, runtime_env["env_vars"])
        if watch.startup_timeout:
            # Ray allows ten minutes for installing by default, which would end the job before `startup_timeout` does.
            setup = {"setup_timeout_seconds": max(600, int(watch.startup_timeout))}
            runtime_env["config"] = {**setup, **runtime_env.get("config", {})}
        metadata = {f"airflow_{key}": str(value) for key, value in to_json(watch.task).items() if value is not None}
        for name, value in (("entrypoint", entrypoint), ("runtime_env", runtime_env)):
            if len(json.dumps(value)) > _MOST_REQUEST_BYTES:
                raise ConfigurationError(f"{name} is larger than the 120 KB that Ray can pass on. Put data in a file.")
        request = {
            "entrypoint": entrypoint,
            "runtime_env": runtime_env,
            "metadata": metadata,
            **_resource_fields(watch.wants),
        }
        return Submission(request, archives)

    def command_job(self, command: str, watch: Watch) -> Submission:
        if watch.deadline is None:
            return self._submission(command, watch, variables={}, package=None)
        # With no store there is no lease, so the deadline is all that ends the job when Airflow cannot.
        timed = f"{_RUN}.runtime.deadline {shlex.join([str(watch.deadline), command])}"
        return self._submission(timed, watch, variables={}, package=cluster_side())

    def store_job(
        self,
        store: Store,
        spec: Spec,
        watch: Watch,
        access: JobAccess,
        imports: list[str],
        stall_timeout: float | None,
    ) -> Submission:
        """Write a job's spec, code and first lease to the store. The job is told only where to find them."""
        assert watch.startup_timeout is not None
        job = JobSpec(
            kind=spec.kind,
            job_id=watch.job_id,
            params=to_json(spec),
            task=watch.task,
            imports=imports,
            runtime_env=self.for_store,
            code_uri=store.put_bytes("code", self.archive.data, ".zip") if self.archive else None,
            startup_timeout=watch.startup_timeout,
            orphan_timeout=watch.orphan_timeout,
            stall_timeout=stall_timeout,
        )
        files = JobFiles(store, watch.job_id)
        files.write_spec(job)
        files.renew_lease(watch.deadline)
        entrypoint = f"{_RUN} {shlex.join([store.root, watch.job_id])}"
        variables, package = access.variables, cluster_side()
        if access.files:
            package = package.with_files(
                {f"airflow_provider_rayxla/{name}": path for name, path in access.files.items()}
            )
        return self._submission(entrypoint, watch, variables={**_JOB_VARIABLES, **variables}, package=package)
