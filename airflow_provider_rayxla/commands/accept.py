"""`rayxla accept`: list the files that a data check has flagged, or accept some of them."""

import argparse

from airflow_provider_rayxla.hooks.store import StoreConnection
from airflow_provider_rayxla.planning.arguments import Arguments, as_text
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError
from airflow_provider_rayxla.store.datasets.verdicts import Verdicts, is_named


def _accept(verdicts: Verdicts, names: list[str]) -> list[str]:
    flagged = verdicts.open_ones()
    if not names:
        lines = [f"{key}  {reason}" for key, (_, reasons) in flagged.items() for reason in reasons]
        return lines or [f"No file is flagged in {verdicts.store.root}."]
    chosen = {name: [key for key, (source, _) in flagged.items() if is_named(key, source, [name])] for name in names}
    if unknown := [name for name, keys in chosen.items() if not keys]:
        raise ConfigurationError(f"No flagged file is {unknown[0]!r}. `rayxla accept` alone lists those that are.")
    sources = {key: flagged[key][0] for keys in chosen.values() for key in keys}
    for key, source in sources.items():
        verdicts.accept(key, source)
    return [f"Accepted {source} ({key})." for key, source in sources.items()]


def main(options: argparse.Namespace) -> int:
    try:
        connection = StoreConnection(Arguments(options).optional("aws_conn_id", as_text), options.gcp_conn_id)
        print(*_accept(Verdicts(connection.open(options.store)), options.files), sep="\n")
    except RayXLAError as error:
        print(error)
        return 1
    return 0
