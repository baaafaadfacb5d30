"""`rayxla export`: write a model into a folder from which it predicts without the store."""

import argparse
import sys

from airflow_provider_rayxla.hooks.store import StoreConnection
from airflow_provider_rayxla.opening import open_in
from airflow_provider_rayxla.planning.arguments import Arguments, as_text
from airflow_provider_rayxla.protocol.errors import RayXLAError


def main(options: argparse.Namespace) -> int:
    try:
        connection = StoreConnection(Arguments(options).optional("aws_conn_id", as_text), options.gcp_conn_id)
        store = None if "/" in options.checkpoint else connection.open(options.store).root
        checkpoint = open_in(connection.storage, options.checkpoint, store, options.as_of)
        checkpoint.export(options.folder)
    except (RayXLAError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    print(f"Exported {checkpoint.uri} to {options.folder}")
    return 0
