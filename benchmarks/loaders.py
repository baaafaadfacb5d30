"""The feed beside litdata and a DataLoader on local files, on the same rows."""

import shutil
from pathlib import Path

from benchmarks.harness import report

# `make bench` installs it here. It would otherwise look online for a newer version of itself.
LITDATA = {"PYTHONPATH": str(Path(__file__).parents[1] / ".tools" / "litdata"), "LITDATA_DISABLE_VERSION_CHECK": "1"}


def compare(bench, content, processes, dataset, local):
    """`local` has the rows of `dataset`, as a .npy file or a folder of JPEGs."""
    chunks, remote, cache = bench.folder / f"chunks-{content}", bench.new_store(), bench.folder / "litdata"
    bench.process("to_litdata.py", local, chunks, **LITDATA)
    for path in chunks.iterdir():
        bench.storage.upload(path, f"{remote}/{path.name}")
    loaders = {"feed": [dataset.uri], "litdata": [remote, cache], "local": [local]}
    settings = {**LITDATA, "BENCH_ENDPOINT": bench.s3.endpoint, "AWS_DEFAULT_REGION": bench.s3.region}
    rates = {name: [] for name in loaders}
    for _ in range(bench.rounds):
        for name, where in loaders.items():
            for folder in (cache, bench.folder / "node"):
                shutil.rmtree(folder, ignore_errors=True)
            rates[name].append(
                bench.process("epochs.py", name, content, processes, 2, *where, **settings)["rows_per_second"]
            )

    def thousands(name, epoch):
        return [run[epoch] / 1e3 for run in rates[name]]

    for name, epoch, reach in (("litdata", 0, "over 1"), ("litdata", 1, "over 1"), ("local", 1, "at least 0.9")):
        what = f"Feed of {content}, {('first', 'warm')[epoch]} epoch, against {name}"
        report(what, thousands("feed", epoch), thousands(name, epoch), reach, unit="k rows/s")
    bench.remove(remote)
