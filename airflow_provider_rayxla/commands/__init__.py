"""The subcommands of `rayxla` that use an Airflow installation's connections."""
