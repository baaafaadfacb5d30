"""`rayxla models`: the aliases of a store, and their history."""

import argparse
import json
import sys
from datetime import UTC, datetime

from airflow_provider_rayxla.hooks.store import StoreConnection
from airflow_provider_rayxla.planning.arguments import Arguments, as_text
from airflow_provider_rayxla.protocol.codec import Json, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError
from airflow_provider_rayxla.store.models.aliases import Alias, Version


def _line(entry: Version) -> str:
    when = datetime.fromtimestamp(entry.created_at, UTC).strftime("%Y-%m-%d %H:%M UTC")
    score = f"{entry.metric} {entry.metrics[entry.metric]:.6g}"
    return f"{entry.version:>5}  {when}  {entry.action:<8}  {score}  {entry.checkpoint_uri}"


def _as_json(alias: Alias, history: list[Version]) -> Json:
    entries = [{k: v for k, v in to_json(entry).items() if k not in ("token", "parent")} for entry in reversed(history)]
    current = {key: entries[0][key] for key in ("version", "checkpoint_uri", "hold")}
    return {"model_name": alias.model_name, "alias": alias.name, **current, "history": entries}


def main(options: argparse.Namespace) -> int:
    try:
        store = StoreConnection(Arguments(options).optional("aws_conn_id", as_text), options.gcp_conn_id).open(
            options.store
        )
        aliases = [alias for alias in Alias.all(store) if options.model in (None, alias.model_name, str(alias))]
        if options.model and not aliases:
            raise ConfigurationError(f"{store.root} has no model {options.model!r}.")
        found = [(alias, alias.history()) for alias in aliases]
    except RayXLAError as error:
        print(error, file=sys.stderr if options.json else sys.stdout)
        return 1
    if options.json:
        print(json.dumps([_as_json(*pair) for pair in found], indent=2))
        return 0
    for alias, history in found:
        hold = ", on hold" if history[-1].hold else ""
        print(f"{alias}: version {len(history)}{hold}", *map(_line, history[::-1]), sep="\n")
    if not found:
        print(f"No model has been promoted in {store.root}.")
    return 0
