"""`python -m tests.drill [--rounds N] [--seed FIRST]`"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.drill.checks import check
from tests.drill.rounds import Round, plan
from tests.drill.services import Site


def play(site, label, mode, moments, seed, undisturbed):
    started, run = time.monotonic(), Round(site, mode)
    try:
        run.play(moments, seed)
        weights, verdict = check(run, undisturbed), "ok"
    except AssertionError as error:
        weights, verdict = None, f"FAILED in {run.key[1]}: {error}"
    tries = {task["task_id"]: task["try_number"] for task in run.tasks() if task["try_number"] > 1}
    facts = [mode, *run.done, *(f"{count} tries of {task}" for task, count in tries.items())]
    print(f"{label}: {', '.join(facts)}; {time.monotonic() - started:.0f} s: {verdict}", flush=True)
    return weights


def drill(folder, seeds):
    """Whether every round passed."""
    with Site(folder) as site:
        undisturbed = play(site.start(), "Undisturbed", "deferred", [], 0, None)
        if not undisturbed:
            return False
        passed = sum(bool(play(site, f"Seed {seed}", *plan(seed), seed, undisturbed)) for seed in seeds)
    print(f"{passed} of {len(seeds)} rounds passed.")
    return passed == len(seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Inject seeded faults into a retrain on the real stack.")
    parser.add_argument("--rounds", type=int, default=9, help="nine rounds have every kind of fault")
    parser.add_argument("--seed", type=int, default=0, help="the first round's; each further round takes the next")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logs = Path(tempfile.mkdtemp(prefix="rayxla-drill-"))
    print(f"Logs are in {logs}, which is kept after a failure.", flush=True)
    if not drill(logs, range(options.seed, options.seed + options.rounds)):
        sys.exit(1)
    shutil.rmtree(logs)
