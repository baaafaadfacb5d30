"""A function as source text that runs on its own, in another Python."""

import ast
import builtins
import inspect
import symtable
from collections.abc import Callable, Iterator
from typing import Any

from airflow_provider_rayxla.protocol.errors import ConfigurationError, name_some


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _global_names(child)


def source_of(function: Callable[..., Any]) -> str:
    """The function's source without its decorators. A function that uses names from outside itself is refused."""
    name = function.__name__
    try:
        text = inspect.getsource(function)
        # An indented function is wrapped in `if True:`, because dedenting it would change its multi-line strings.
        definition = ast.parse(f"if True:\n{text}").body[0].body[0] if text[0].isspace() else ast.parse(text).body[0]  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError):
        definition = None
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        raise ConfigurationError(f"@task.ray cannot read the source of {name}. Define it with `def`, in a file.")
    definition.decorator_list = []
    source = f"from __future__ import annotations\n\n{ast.unparse(definition)}\n"
    outside = set(_global_names(symtable.symtable(source, name, "exec"))) - {*vars(builtins), name}
    if outside:
        raise ConfigurationError(
            f"{name} uses {name_some(sorted(outside))} from the DAG file, which the cluster does not have. "
            "Import modules inside the function, and pass values as arguments."
        )
    return source
