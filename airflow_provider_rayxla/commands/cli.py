"""The `rayxla` command. Each subcommand imports what it needs only when it runs."""

import argparse
from collections.abc import Sequence
from importlib import import_module

from airflow_provider_rayxla.commands.connections import use_airflow_database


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

    check = commands.add_parser("check", help="prove a cluster, its devices and its access to the store")
    check.add_argument("--conn-id", default="ray_default", help="the Ray connection (default: %(default)s)")
    check.add_argument("--device", required=True, help="xla-cpu, tpu, neuron, cpu or gpu")
    check.add_argument("--num-workers", default="1")
    check.add_argument("--devices-per-worker")
    check.add_argument("--strategy", choices=("ddp", "fsdp"), default="ddp")
    check.add_argument("--scaling-kwargs", metavar="JSON", help="for Ray's ScalingConfig, as a TPU slice needs")
    check.add_argument("--runtime-env", metavar="JSON")
    check.add_argument("--startup-timeout", type=float, default=600, metavar="SECONDS")
    check.add_argument("--forward-credentials", action="store_true")
    check.add_argument("--verbose", action="store_true", help="show all of the job's output")
    _add_store(check, "check")

    models = commands.add_parser("models", help="list the aliases of a store and their history")
    models.add_argument("model", nargs="?", help="only this model, or model@alias")
    models.add_argument("--json", action="store_true", help="print JSON, for programs")
    _add_store(models, "models")

    return parser


def _add_store(parser: argparse.ArgumentParser, module: str) -> None:
    """Options for a subcommand that `module` in `commands` carries out."""
    parser.add_argument("--store", metavar="URI", help="default: [rayxla] store in Airflow's configuration")
    parser.add_argument("--aws-conn-id", default="aws_default", help="None for ambient credentials")

    def run(arguments: argparse.Namespace) -> int:
        use_airflow_database()
        return int(import_module(f"airflow_provider_rayxla.commands.{module}").main(arguments))

    parser.set_defaults(run=run)


def _demo(arguments: argparse.Namespace) -> int:
    from airflow_provider_rayxla.local import demo

    return demo.main(ui=arguments.ui)
