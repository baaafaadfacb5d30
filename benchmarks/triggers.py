"""500 deferred training tasks on one real triggerer, with a real store and a stand-in for the dashboard."""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.protocol.progress import Progress
from airflow_provider_rayxla.store.job_files import JobFiles
from airflow_provider_rayxla.store.root import Store
from benchmarks.harness import report

TASKS, SECONDS, REPORT_SECONDS = 500, 90, 30
CURVES = {"loss": [[step, 0.12345] for step in range(600)]}


class Dashboard(BaseHTTPRequestHandler):
    """Every job runs, and has printed one line."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_GET(self):
        body = b"training\n"
        if self.path.startswith("/api/jobs/"):
            self.server.polls[self.path] += 1
            body = json.dumps({"status": "RUNNING", "driver_node_id": "node"}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def report_progress(store, until):
    """Each job's progress changes once in `REPORT_SECONDS`."""
    step = 0
    while not until():
        step += 1
        JobFiles(store, f"t{step % TASKS}").write_progress(Progress(phase="training", step=step, curves=CURVES))
        time.sleep(REPORT_SECONDS / TASKS)


def run(bench):
    store, file = Store(bench.storage, bench.new_store()), bench.folder / "probe"
    with ThreadingHTTPServer(("127.0.0.1", 0), Dashboard) as server, bench.airflow() as airflow:
        server.polls, server.block_on_close, server.handle_error = Counter(), False, lambda *args: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ray = SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", token=None)
        stack.add_connections(airflow, bench.s3, ray)
        airflow.kill("scheduler")
        for _ in range(TASKS // 10 + 1):
            airflow.trigger("many")
        bench.process("loop_probe.py", store.root, file, **airflow.env)
        bench.process("loop_probe.py", store.root, **airflow.env)
        report_progress(store, lambda: len(server.polls) == TASKS)
        start, polls = time.time(), server.polls.total()
        report_progress(store, lambda: time.time() > start + SECONDS)
        polls = server.polls.total() - polls
        samples = [json.loads(line) for line in file.read_text().splitlines()]
        server.shutdown()
    for what, watching in (("while they start", False), ("while they watch", True)):
        waits = [1000 * longest for at, longest, _ in samples if (at > start) == watching]
        report(f"{TASKS} triggers, the loop's longest block in each second {what}", waits, None, "under 200", unit="ms")
    memory = [rss / 1e6 for at, _, rss in samples if at > start]
    third = len(memory) // 3
    report("Their memory, last third against the middle", memory[-third:], memory[third:-third], "level", unit="MB")
    report("Time between two polls of a job", [SECONDS * TASKS / polls], None, "10 s")
