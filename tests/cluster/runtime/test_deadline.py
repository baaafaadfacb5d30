import subprocess
import sys
import time

import pytest

from airflow_provider_rayxla.cluster.runtime import deadline


def run(command, seconds):
    """In a process group of its own, as Ray runs a job. It returns only once nothing holds its output open."""
    arguments = [sys.executable, "-m", deadline.__name__, str(time.time() + seconds), command]
    return subprocess.run(arguments, capture_output=True, text=True, start_new_session=True, timeout=120)


@pytest.mark.parametrize(("command", "code"), [("true", 0), ("exit 78", 78), ("kill -9 $$", 137)])
def test_a_command_that_ends_in_time_keeps_its_exit_code(command, code):
    assert run(command, 600).returncode == code


def test_a_command_and_its_children_are_ended_at_the_deadline():
    done = run("sleep 600 & sleep 600", 1)

    assert done.returncode == 124 and "execution_timeout has passed" in done.stdout
