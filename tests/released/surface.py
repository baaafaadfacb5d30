"""What a DAG or a program can name, as plain data. It describes whichever version of the package is imported."""

import argparse
import inspect
import tomllib
from importlib import import_module
from pathlib import Path
from unittest import mock

PACKAGE = "airflow_provider_rayxla"


def _is_ours(thing):
    return thing.__module__.startswith(PACKAGE)


def resolve(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def public_paths():
    """The names that the manual shows: those of the package itself, of `xla` and of `errors`, and `@task.ray`."""
    paths = [f"{PACKAGE}.decorators.ray.RayFunctionOperator"]
    for module in (PACKAGE, f"{PACKAGE}.xla"):
        paths += [f"{module}.{name}" for name in import_module(module).__all__]
    errors = inspect.getmembers(import_module(f"{PACKAGE}.errors"), inspect.isclass)
    return sorted(paths + [f"{PACKAGE}.errors.{name}" for name, kind in errors if issubclass(kind, Exception)])


def _arguments(function):
    """By name: the default, and the place of an argument that can be given by position."""
    described = {}
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name != "self" and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            default = "required" if argument.default is argument.empty else repr(argument.default)
            described[argument.name] = default if argument.kind is argument.KEYWORD_ONLY else f"{place}: {default}"
    return described


def describe(thing):
    if not callable(thing):
        return {"value": thing}
    if not inspect.isclass(thing):
        return {"arguments": _arguments(thing)}
    own = [kind for kind in reversed(thing.__mro__) if _is_ours(kind) and "__init__" in vars(kind)]
    described = {"arguments": {name: text for kind in own for name, text in _arguments(kind.__init__).items()}}
    if issubclass(thing, Exception):
        described |= {"retryable": thing.retryable, "bases": [kind.__name__ for kind in thing.__mro__[1:]]}
    if hasattr(thing, "template_fields") and hasattr(thing, "operator_extra_links"):
        described["template_fields"] = sorted(thing.template_fields)
        described["links"] = {link.name: link.xcom_key for link in thing.operator_extra_links}
    return described


def members(thing, names):
    """The arguments of each method among `names`, and nothing for an attribute."""
    found = {name: getattr(thing, name) for name in names}
    return {name: _arguments(member) if inspect.ismethod(member) else {} for name, member in found.items()}


def commands():
    """By subcommand, each flag or positional argument of `rayxla`."""
    project = tomllib.loads((Path(import_module(PACKAGE).__file__).parents[1] / "pyproject.toml").read_text())
    main = resolve(project["project"]["scripts"]["rayxla"].replace(":", "."))
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value.run.return_value = 0
        main([])
    (subcommands,) = parse.call_args.args[0]._subparsers._group_actions
    return {
        name: {
            flag: {
                "default": action.default,
                "required": action.required,
                "nargs": action.nargs,
                "choices": list(action.choices or ()),
            }
            for action in parser._actions
            if action.dest != "help"
            for flag in action.option_strings or [action.dest]
        }
        for name, parser in subcommands.choices.items()
    }


def provider():
    from airflow_provider_rayxla.provider_info import get_provider_info

    info = get_provider_info()
    return {
        "connections": {
            kind["connection-type"]: {"hook": kind["hook-class-name"], "fields": list(kind["conn-fields"])}
            for kind in info["connection-types"]
        },
        "decorators": {entry["name"]: entry["class-name"] for entry in info["task-decorators"]},
        "links": info["extra-links"],
        "config": {section: list(body["options"]) for section, body in info["config"].items()},
    }


def views():
    from airflow_provider_rayxla.ui.plugin import RayXLAPlugin

    return {
        view["url_route"]: {key: view[key] for key in ("destination", "href")} for view in RayXLAPlugin.external_views
    }


def lost(released, now, where=""):
    """What `released` has and `now` lacks or has otherwise. Dicts and lists may have grown."""
    if isinstance(released, dict):
        return [
            line
            for key, value in released.items()
            for line in (lost(value, now[key], f"{where}/{key}") if key in now else [f"{where}/{key} is gone"])
        ]
    if isinstance(released, list):
        return [f"{where} no longer has {item!r}" for item in released if item not in now]
    # An argument that was required may gain a default.
    return [] if released in (now, "required") else [f"{where} was {released!r}, and is {now!r}"]
