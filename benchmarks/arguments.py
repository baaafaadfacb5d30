"""A 2.5 GB argument on 4 workers: how often it is downloaded, and what it adds to the node's memory in training."""

import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
import psutil

from benchmarks.harness import report

SIZE = 2_500_000_000


class Relay(socketserver.BaseRequestHandler):
    """Passes connections on to the S3 server, and counts the bytes that come back."""

    def handle(self):
        with socket.create_connection(self.server.target) as upstream:
            threading.Thread(target=self.copy, args=(self.request, upstream, []), daemon=True).start()
            self.copy(upstream, self.request, self.server.received)

    def copy(self, source, sink, sizes):
        with suppress(OSError):
            while block := source.recv(1 << 20):
                sizes.append(len(block))
                sink.sendall(block)
            sink.shutdown(socket.SHUT_WR)


def memory_of_the_node():
    """The proportional set size of all but the S3 server, so that shared memory counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += 0 if process.name() == "weed" else process.memory_full_info().pss
    return total


def train(bench, table, relay):
    from airflow_provider_rayxla import RayXLATrainOperator

    gate = bench.folder / f"gate-{time.time_ns()}"
    gate.mkdir()
    arguments = {
        "store": bench.new_store(),
        "model": "models:Lookup",
        "model_kwargs": {"gate": str(gate)},
        "object_args": {"table": table},
        "trainer_kwargs": {"max_epochs": 1},
        "runtime_env": {"env_vars": {"AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{relay.server_address[1]}"}},
    }
    relay.received.clear()
    with bench.cluster(object_store_bytes=3 << 30), ThreadPoolExecutor() as pool:
        job = pool.submit(bench.operator, RayXLATrainOperator, device="xla-cpu", num_workers=4, **arguments)
        while len(list(gate.iterdir())) < 4 and not job.done():
            time.sleep(0.5)
        memory = memory_of_the_node()
        (gate / "open").touch()
        job.result()
    return memory, sum(relay.received)


def run(bench):
    for name, size in (("large", SIZE), ("small", 1024)):
        np.save(bench.folder / "table.npy", np.ones((size // 256, 64), np.float32))
        bench.storage.upload(bench.folder / "table.npy", f"s3://raw/arguments/{name}.npy")
    added, downloaded = [], []
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads, relay.block_on_close = True, False
        relay.target, relay.received = ("127.0.0.1", urlsplit(bench.s3.endpoint).port), []
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        for _ in range(bench.rounds):
            without, _ = train(bench, "s3://raw/arguments/small.npy", relay)
            memory, received = train(bench, "s3://raw/arguments/large.npy", relay)
            added.append((memory - without) / 1e9)
            downloaded.append(received / 1e9)
        relay.shutdown()
    report("Argument, downloaded against its size", downloaded, [SIZE / 1e9], "once", unit="GB")
    report("Argument, memory added against its size", added, [SIZE / 1e9], "at most 1.3", unit="GB")
    bench.remove("s3://raw/arguments")
