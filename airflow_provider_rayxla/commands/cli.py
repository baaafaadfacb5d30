"""The `rayxla` command. Each subcommand imports what it needs only when it runs."""

import argparse
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from airflow_provider_rayxla.upstream.airflow import use_airflow_database


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    arguments = _parser().parse_args(argv)
    return int(arguments.run(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rayxla", description="Retrain Lightning models from Airflow, on Ray and XLA."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="run the example pipeline on a local Airflow, Ray and S3")
    demo.add_argument("--ui", action="store_true", help="stay up afterwards, and print Airflow's address and login")
    demo.set_defaults(run=_demo)

    run = commands.add_parser("run", help="try your own DAG on this machine, apart from its store and its cluster")
    run.add_argument("dag_file", metavar="DAG_FILE")
    run.add_argument("--dag-id", help="needed if the file has several DAGs")
    run.add_argument("--device", help="default: the DAG's if it is cpu or xla-cpu, else the nearest of those two")
    run.add_argument("--num-workers", default="1", help="default: %(default)s, whatever the DAG says")
    run.add_argument("--max-steps", metavar="N", help="end each training after N steps")
    run.add_argument("--source", action="append", default=[], metavar="[TASK_ID=]PATH", help="a local sample")
    run.add_argument("--skip", action="append", default=[], metavar="TASK_ID", help="count this task as done")
    run.add_argument("--conf", metavar="JSON", help="the run's conf, which sets its params")
    run.add_argument("--logical-date", type=datetime.fromisoformat, metavar="DATE", help="default: now")
    run.add_argument("--store", metavar="FOLDER", help="keeps the cache between runs (default: a new temporary one)")
    run.add_argument("--install", action="store_true", help="install the packages that runtime_env lists")
    run.set_defaults(run=_run)

    check = commands.add_parser("check", help="prove a cluster, its devices and its access to the store")
    check.add_argument("--conn-id", default="ray_default", help="the Ray connection (default: %(default)s)")
    check.add_argument("--device", required=True, help="xla-cpu, tpu, neuron, cpu or gpu")
    check.add_argument("--num-workers", default="1")
    check.add_argument("--devices-per-worker")
    check.add_argument("--strategy", choices=("ddp", "fsdp"), default="ddp")
    check.add_argument("--checkpoint-format", choices=("file", "sharded"), default="file")
    check.add_argument("--scaling-kwargs", metavar="JSON", help="for Ray's ScalingConfig, as a TPU slice needs")
    check.add_argument("--runtime-env", metavar="JSON")
    check.add_argument("--startup-timeout", type=float, default=600, metavar="SECONDS")
    check.add_argument("--forward-credentials", action="store_true")
    check.add_argument("--verbose", action="store_true", help="show all of the job's output")
    _add_store_options(check)
    check.set_defaults(run=_check)

    models = commands.add_parser("models", help="list the aliases of a store and their history")
    models.add_argument("model", nargs="?", help="only this model, or model@alias")
    models.add_argument("--json", action="store_true", help="print JSON, for programs")
    _add_store_options(models)
    models.set_defaults(run=_models)

    export = commands.add_parser("export", help="write a model into a folder that predicts without the store")
    export.add_argument("checkpoint", help="a checkpoint's URI, or an alias such as delay@production:3")
    export.add_argument("folder", help="a new or empty local folder")
    export.add_argument("--as-of", metavar="TIME", help="the version that the alias had then")
    _add_store_options(export)
    export.set_defaults(run=_export)

    accept = commands.add_parser("accept", help="accept files that a data check has flagged, or list them")
    accept.add_argument("files", nargs="*", metavar="FILE", help="a flagged file's id or name")
    _add_store_options(accept)
    accept.set_defaults(run=_accept)

    return parser


def _uri(given: str) -> str:
    return given if "://" in given else str(Path(given).absolute())


def _add_store_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", type=_uri, metavar="URI", help="default: [rayxla] store in Airflow's configuration")
    parser.add_argument("--aws-conn-id", default="aws_default", help="None for ambient credentials")
    parser.add_argument("--gcp-conn-id", help="for a gs:// store (default: ambient credentials)")


def _run(arguments: argparse.Namespace) -> int:
    from airflow_provider_rayxla.commands import run

    return run.main(arguments)


def _check(arguments: argparse.Namespace) -> int:
    use_airflow_database()
    from airflow_provider_rayxla.commands import check

    return check.main(arguments)


def _models(arguments: argparse.Namespace) -> int:
    use_airflow_database()
    from airflow_provider_rayxla.commands import models

    return models.main(arguments)


def _export(arguments: argparse.Namespace) -> int:
    use_airflow_database()
    from airflow_provider_rayxla.commands import export

    return export.main(arguments)


def _accept(arguments: argparse.Namespace) -> int:
    use_airflow_database()
    from airflow_provider_rayxla.commands import accept

    return accept.main(arguments)


def _demo(arguments: argparse.Namespace) -> int:
    from airflow_provider_rayxla.local import demo

    return demo.main(ui=arguments.ui)
