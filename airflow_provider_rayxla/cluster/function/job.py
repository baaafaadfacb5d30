"""The job behind `@task.ray`."""

import asyncio
import inspect
import json
import linecache
import sys
from types import ModuleType
from typing import Any

from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.function import FunctionSpec
from airflow_provider_rayxla.usercode import building


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def run(driver: Driver) -> Any:
    call = from_json(FunctionSpec, driver.spec.params)
    building.import_all(driver.spec.imports)
    # The module is named `__main__` so that Ray pickles what it defines by value. Workers could not import it.
    module = ModuleType("__main__")
    filename = f"<task {call.name}>.py"
    linecache.cache[filename] = (len(call.source), None, call.source.splitlines(keepends=True), filename)
    exec(compile(call.source, filename, "exec"), module.__dict__)
    sys.argv[1:] = []
    driver.update(phase="running")
    result = getattr(module, call.name)(*call.args, **call.kwargs)
    result = asyncio.run(result) if inspect.iscoroutine(result) else result
    try:
        return json.loads(json.dumps(result, allow_nan=False, default=_as_json))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"{call.name} must return JSON, but {error}. Store it, and return its URI.") from None
