"""`script=`: a file of `working_dir`, and its arguments."""

import posixpath
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.planning.object_arguments import stage_arguments
from airflow_provider_rayxla.planning.plan import Inputs
from airflow_provider_rayxla.protocol.errors import ConfigurationError, did_you_mean
from airflow_provider_rayxla.protocol.model import ModelSpec
from airflow_provider_rayxla.protocol.script_arguments import DATASET, named_in

# A script builds its own model and data loaders, so these arguments would have no effect.
_NOT_WITH_A_SCRIPT = (
    *("model", "model_kwargs", "datamodule", "datamodule_kwargs"),
    *("collate", "collate_kwargs", "global_batch_size"),
)


def _words(value: Any) -> list[str]:
    value = arguments.literal(value)
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ConfigurationError(f"script is {value!r}: {error}. Pass it as a list.") from None
    words = arguments.as_json("script", words)
    if not isinstance(words, Sequence) or not words or any(isinstance(word, Mapping | list | None) for word in words):
        raise ConfigurationError(
            f"script is {repr(value)[:200]}, but must be a file and its arguments, as ['train.py', '--lr', '0.1']. "
            "For a dataset or a file, pass dataset= or object_args=, and write {dataset} or {name} in an argument."
        )
    return [str(word) for word in words]


def _file(inputs: Inputs, name: str) -> str:
    files, file = inputs.environment.files, posixpath.normpath(name)
    if file not in files:
        if not files:
            hint = " Set working_dir to the folder of your project."
        elif name.startswith(("python", "torchrun", "-m")):
            hint = " Leave out the launcher, and start with the file."
        else:
            hint = did_you_mean(file, files)
        raise ConfigurationError(f"script starts with {name!r}, which is no file in working_dir.{hint}")
    if (
        not file.endswith(".py")
        and files[file].read_bytes()[:2] == b"#!"
        and b"python" not in files[file].read_bytes()[:80]
    ):
        raise ConfigurationError(
            f"script starts with {name!r}, which is not Python. Name the Python file that it runs."
        )
    return file


def script_model(inputs: Inputs) -> ModelSpec:
    given = inputs.given
    for name in _NOT_WITH_A_SCRIPT:
        if given.has(name) and arguments.literal(given[name]) != {}:
            raise ConfigurationError(f"script and {name} are both given. A script builds its own model and loaders.")
    first, *rest = _words(given["script"])
    script = [_file(inputs, first), *rest]
    _, object_args = stage_arguments(inputs)
    if DATASET in object_args:
        raise ConfigurationError(
            "object_args has the name 'dataset', which in a script stands for dataset=. Rename it."
        )
    named = named_in(script)
    if DATASET in named and not given.has("dataset"):
        raise ConfigurationError("script has {dataset} in an argument, but the task has no dataset=.")
    if unused := sorted({*object_args, *([DATASET] if given.has("dataset") else [])} - named):
        raise ConfigurationError(
            f"The script would not get {unused[0]!r}. Write {{{unused[0]}}} in the argument that takes its path."
        )
    return ModelSpec(model=script[0], object_args=object_args, script=script)
