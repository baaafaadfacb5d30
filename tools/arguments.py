"""The operators and their arguments, as the code has them."""

import inspect

import airflow_provider_rayxla
from airflow_provider_rayxla.decorators.ray import RayFunctionOperator

_EXPORTED = [name for name in airflow_provider_rayxla.__all__ if name.endswith(("Operator", "Sensor"))]
OPERATORS = [*(getattr(airflow_provider_rayxla, name) for name in _EXPORTED), RayFunctionOperator]


def own_arguments(operator):
    """The keywords that this package's classes add to Airflow's, by name."""
    return {
        name: parameter
        for base in reversed(operator.__mro__)
        if base.__module__.startswith("airflow_provider_rayxla") and "__init__" in vars(base)
        for name, parameter in inspect.signature(base.__init__).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
