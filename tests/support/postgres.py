"""PostgreSQL on loopback, as Airflow's database."""

import os
import shutil
import subprocess
from contextlib import suppress

import psycopg

from airflow_provider_rayxla.local.isolation import LOOPBACK, free_port, isolated_env
from airflow_provider_rayxla.local.process import Service

# It refuses to run as root. In a user namespace of its own, root has another id and still owns its files.
_AS_A_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] if os.getuid() == 0 else []


def can_run_postgres():
    return bool(shutil.which("initdb")) and subprocess.run([*_AS_A_USER, "true"]).returncode == 0


class Postgres(Service):
    def __init__(self, folder):
        super().__init__(folder)
        self.port = free_port()
        self.url = f"postgresql+psycopg://airflow@{LOOPBACK}:{self.port}/postgres"

    def launch(self):
        data, env = self.folder / "data", isolated_env(self.folder)
        create = ["initdb", "--no-sync", "--auth=trust", "--username=airflow", "--encoding=UTF8", "--locale=C", data]
        subprocess.run([*_AS_A_USER, *create], env=env, check=True, capture_output=True)
        settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",
            # Nothing is left in /dev/shm when it is killed.
            "dynamic_shared_memory_type": "mmap",
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        self._spawn("postgres", [*_AS_A_USER, "postgres", "-D", data, *options], env)

    def wait_until_ready(self):
        def answers():
            with suppress(psycopg.OperationalError), psycopg.connect(self.url.replace("+psycopg", "")):
                return True
            return False

        self._wait(answers, "PostgreSQL to accept connections")
