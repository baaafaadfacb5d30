"""The `rayxla` command. Each subcommand imports what it needs only when it runs."""

import argparse
from collections.abc import Sequence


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

    return parser


def _demo(arguments: argparse.Namespace) -> int:
    from airflow_provider_rayxla.local import demo

    return demo.main(ui=arguments.ui)
