"""`rayxla models`: the aliases of a store, and their history."""

import argparse
from datetime import UTC, datetime

from airflow_provider_rayxla.hooks.store import StoreConnection
from airflow_provider_rayxla.planning.arguments import Arguments, as_text
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError
from airflow_provider_rayxla.store.models.aliases import Alias, Version


def _line(entry: Version) -> str:
    when = datetime.fromtimestamp(entry.created_at, UTC).strftime("%Y-%m-%d %H:%M UTC")
    score = f"{entry.metric} {entry.metrics[entry.metric]:.6g}"
    return f"{entry.version:>5}  {when}  {entry.action:<8}  {score}  {entry.checkpoint_uri}"


def main(options: argparse.Namespace) -> int:
    try:
        store = StoreConnection(Arguments(options).optional("aws_conn_id", as_text)).open(options.store)
        aliases = [alias for alias in Alias.all(store) if options.model in (None, alias.model_name, str(alias))]
        if options.model and not aliases:
            raise ConfigurationError(f"{store.root} has no model {options.model!r}.")
        for alias in aliases:
            history = alias.history()
            print(
                f"{alias}: version {len(history)}{', on hold' * history[-1].hold}",
                *map(_line, reversed(history)),
                sep="\n",
            )
    except RayXLAError as error:
        print(error)
        return 1
    if not aliases:
        print(f"No model has been promoted in {store.root}.")
    return 0
