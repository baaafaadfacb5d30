"""Planning the job behind `@task.ray`."""

import inspect
from collections.abc import Mapping
from typing import Any

from airflow_provider_rayxla.jobs.packaging.function_source import source_of
from airflow_provider_rayxla.planning.arguments import as_json
from airflow_provider_rayxla.planning.plan import Inputs, Plan
from airflow_provider_rayxla.planning.resources import entrypoint_resources
from airflow_provider_rayxla.protocol.function import FunctionSpec


def plan(inputs: Inputs, context: Mapping[str, Any]) -> Plan:
    given = inputs.given
    function, args = given["python_callable"], list(given["op_args"])
    # Context values such as `ds` go to parameters that name them, but never into a bare `**kwargs`.
    unfilled = list(inspect.signature(function).parameters)[len(args) :]
    keywords = {**{name: context[name] for name in unfilled if name in context}, **given["op_kwargs"]}
    spec = FunctionSpec(
        name=function.__name__,
        source=source_of(function),
        args=as_json("the function's arguments", args),
        kwargs=as_json("the function's keywords", keywords),
    )
    identity = {"name": spec.name, "source": spec.source, "args": spec.args, "kwargs": spec.kwargs}
    return Plan(identity, inputs.environment, spec, wants=entrypoint_resources(given))
