"""The oldest Airflow that the package allows, with the FAB auth manager. `make test-long` installs it."""

import os
import subprocess

from airflow_provider_rayxla.local.airflow import AirflowInstance

# With this variable, the tests' shared Airflow is the one of that interpreter.
PYTHON = os.environ.get("RAYXLA_OLDEST_AIRFLOW")


class OldestAirflow(AirflowInstance):
    """`viewer` and `user` have FAB's stock roles of those names."""

    def __init__(self, folder, dags_folder, *, env, **options):
        fab = {"AIRFLOW__CORE__AUTH_MANAGER": "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"}
        limits = {"AIRFLOW__FAB__AUTH_RATE_LIMITED": "False"}
        super().__init__(folder, dags_folder, env=env | fab | limits, python=PYTHON, **options)

    def command(self, *arguments):
        done = subprocess.run([self.python, "-P", "-m", "airflow", *arguments], env=self.env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    def _add_users(self):
        for name in (self.username, "viewer", "user"):
            names = ["--username", name, "--firstname", name, "--lastname", name, "--email", f"{name}@localhost"]
            self.command("users", "create", *names, "--role", name.title(), "--password", self.password)
