"""`python -m benchmarks [name ...] [--rounds N]`"""

import argparse
import os
import platform
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Bench

NAMES = (
    *("cache", "feed", "shuffle", "decoding", "collate", "arguments", "checkpoints", "predictor", "parts"),
    *("sharded", "startup", "step", "day", "latency", "imports", "triggers", "growth", "years"),
    *("small_jobs", "many_files", "feed_growth", "large_file", "evaluation", "widths", "windows", "data_checks"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(NAMES)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {options.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder, Bench(Path(folder), options.rounds) as bench:
        for name in options.names or NAMES:
            import_module(f"benchmarks.{name}").run(bench)
