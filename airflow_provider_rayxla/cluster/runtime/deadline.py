"""Runs a shell command until a point in time: `python -m ...deadline <epoch seconds> <command>`. Needs Python alone."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from airflow_provider_rayxla.protocol.job import EXIT_DEADLINE

_GRACE_SECONDS = 3


def main(deadline: float, command: str) -> int:
    process = subprocess.Popen(command, shell=True)
    try:
        code = process.wait(max(0, deadline - time.time()))
    except subprocess.TimeoutExpired:
        print("[rayxla] The task's execution_timeout has passed. Ending the job.", flush=True)
        # Ray gave this job a process group of its own, and kills what is left of it when this process exits.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpgrp(), signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        process.kill()
        return EXIT_DEADLINE
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2]))
