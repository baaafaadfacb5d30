"""How long a 500 MB checkpoint holds training up, against a synchronous save and upload."""

from benchmarks.harness import report


def run(bench):
    store = bench.new_store()
    times = bench.process("checkpoint_stall.py", store, str(bench.rounds))
    report(f"Checkpoint of {times['size'] / 1e6:.0f} MB, stall", times["ours"], times["synchronous"], "at most 0.25")
    bench.remove(store)
