"""`python -m tools.reference`: write the operators' page of the manual from their docstrings and signatures."""

import inspect
import re
from datetime import timedelta
from pathlib import Path

from tools.arguments import OPERATORS, own_arguments

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "operators.md"
INTRODUCTION = """\
<!-- `make docs` writes this page from the operators' docstrings. Edit those. -->

# Operators

Every operator is imported from `airflow_provider_rayxla`, and `@task.ray` is on Airflow's own `task`. All arguments but
`deferrable` and `poke_interval` may be Jinja templates, so they are checked when the task runs, not when the DAG is
parsed. A duration is a `timedelta` or a number of seconds. The [glossary](glossary.md) explains words such as store,
state, alias and champion.

An operator returns a small dict, and also pushes each key as an XCom of its own: `train.output["checkpoint_uri"]`.
Where an argument takes a URI, you can pass the upstream task's whole result instead: `checkpoint=train.output`. That is
also how results are passed to `.expand()`."""
# In the order of a retrain's life. The others follow by name.
FIRST = ("Preprocess", "CheckData", "Train", "Evaluate", "Promote", "Predict", "Rollback", "Prune")
# The base classes whose arguments are listed once, with the title of that list.
SHARED = {
    "UsesRay": "The cluster",
    "BaseRayOperator": "The job",
    "UsesStore": "The store",
    "BaseStoreJobOperator": "A job that uses the store",
    "BaseDeviceOperator": "The workers",
    "UsesMlflow": "MLflow",
    "BaseEntrypointOperator": "Resources of a command or function",
}


def parse(kind):
    """A class's own docstring, as its prose and the meaning of each argument."""
    prose, *rest = re.split(r"^:param (\w+):", inspect.cleandoc(vars(kind).get("__doc__") or ""), flags=re.M)
    meanings = (" ".join(text.split()).removesuffix(".") for text in rest[1::2])
    return prose.strip(), dict(zip(rest[::2], meanings, strict=True))


def default_of(parameter):
    if parameter.default is parameter.empty:
        return "required"
    if isinstance(parameter.default, timedelta):
        minutes = parameter.default.total_seconds() / 60
        return f"{minutes:g} minutes" if minutes <= 60 else f"{minutes / 60:g} hours"
    return f"`{parameter.default}`"


def rows_of(operator):
    """The table rows of an operator's arguments, by the title of their shared list. Its own are under None."""
    left, rows = own_arguments(operator), {}
    for base in (base for base in operator.__mro__ if base.__module__.startswith("airflow_provider_rayxla")):
        for name, meaning in parse(base)[1].items():
            row = f"| `{name}` | {default_of(left.pop(name))} | {meaning} |"
            rows.setdefault(SHARED.get(base.__name__), []).append(row)
    if left:
        raise ValueError(f"The docstring of {operator.__name__} does not describe {', '.join(left)}.")
    return rows


def table(rows):
    return "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows])


def place_of(operator):
    return next((at for at, word in enumerate(FIRST) if word in operator.__name__), len(FIRST)), operator.__name__


def page():
    parts, shared = [INTRODUCTION], {}
    for operator in sorted(OPERATORS, key=place_of):
        rows = rows_of(operator)
        parts += [f"## `{getattr(operator, 'custom_operator_name', operator.__name__)}`", parse(operator)[0]]
        if own := rows.pop(None, None):
            parts.append(table(own))
        if titles := [title for title in SHARED.values() if title in rows]:
            links = ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in titles)
            parts.append(f"Shared arguments: {links}.")
        shared |= rows
    parts.append("## Shared arguments")
    parts += [f"### {title}\n\n{table(shared[title])}" for title in SHARED.values()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
