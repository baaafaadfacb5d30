"""Explaining a cache miss, by comparing a task's request with its previous one."""

from dataclasses import replace

from airflow_provider_rayxla.protocol.codec import Json, to_json
from airflow_provider_rayxla.protocol.dataset import Function, Recipe, Request
from airflow_provider_rayxla.protocol.errors import name_some

_COMPARED_SEPARATELY = ("transform", "row_schema", "tables")


def _function_changes(name: str, old: Function | None, new: Function | None) -> list[str]:
    if old is None or new is None or old.reference != new.reference:
        return [name] if old != new else []
    edited = sorted(file for file in {*old.code, *new.code} if old.code.get(file) != new.code.get(file))
    changes = []
    if old.kwargs_order != new.kwargs_order:
        changes.append(f"{name}_kwargs")
    if edited:
        changes.append(f"the code of {name} ({name_some(edited)})")
    return changes


def _sections(recipe: Recipe) -> list[Json]:
    # The end of a split by time moves with every DAG run, so it is not reported. Its effect shows as new files.
    by_time = recipe.splitting.by_time
    splitting = replace(recipe.splitting, by_time=by_time and replace(by_time, end=None))
    return [to_json(section) for section in (recipe.reading, splitting, recipe.preparation)]


def _ids(request: Request) -> dict[str, list[str]]:
    return {split: [file.id for file in files] for split, files in request.sources.items()}


def _changed_settings(old: Request, new: Request) -> list[str]:
    names = {"state_uri": "the fitted state", "variables": "runtime_env's env_vars"}
    names |= {"by_content": "what the split hash covers", "by_time": "the splits by time"}
    names |= {"grouping": "group_by, order_by or lookback"}
    before, after = (
        {
            key: value
            for part in _sections(request.recipe)
            for key, value in part.items()
            if key not in _COMPARED_SEPARATELY
        }
        for request in (old, new)
    )
    changed = [names.get(key, key) for key in after if before[key] != after[key]]
    if old.fitted_on and old.fitted_on != new.fitted_on:
        changed.append("the columns that the state was fitted on")
    changed += _function_changes("transform", old.recipe.preparation.transform, new.recipe.preparation.transform)
    changed += _function_changes("row_schema", old.recipe.preparation.row_schema, new.recipe.preparation.row_schema)
    changed += _function_changes("fit", old.fit, new.fit)
    changed += [
        n for n in ("feature_columns", "allow_batch_dependence") if getattr(old.recipe, n) != getattr(new.recipe, n)
    ]
    tables = zip(new.recipe.preparation.joins, old.joined, new.joined, strict=False)
    changed += [f"the joined table {join}" for join, was, now in tables if was.version != now.version]
    if old.previous != new.previous:
        changed.append("the state of extend_from")
    schemas = [{table.schema for table in request.recipe.reading.tables} for request in (old, new)]
    if all(schemas) and schemas[0] != schemas[1]:
        changed.append("the table's columns")
    return changed


def explain_miss(old: Request | None, new: Request) -> str:
    """Say why the dataset that a task made last time cannot be reused."""
    if new.refresh:
        return "refresh=True"
    if old is None:
        return "this task has not made a dataset in this store before"
    changed = _changed_settings(old, new)
    reasons = [f"changed: {', '.join(changed)}"] if changed else []
    # A file that has only moved is neither new nor removed.
    both = {file.whole_id for file in old.files} & {file.whole_id for file in new.files}
    was, now = ({f.name: f.whole_id for f in request.files if f.whole_id not in both} for request in (old, new))
    for what, files in (
        ("new", [name for name in now if name not in was]),
        ("changed", [name for name in now if was.get(name, now[name]) != now[name]]),
        ("removed", [name for name in was if name not in now]),
    ):
        if files:
            reasons.append(f"{len(files)} {what} ({name_some(files, 3)})")
    if not reasons and not new.lacks_times and _ids(old) != _ids(new):
        reasons.append("files moved between splits, or changed their order")
    return "; ".join(reasons) or (
        "cached shards are missing or damaged, the last try did not finish, "
        "or this provider or a package of the transform has been upgraded"
    )
