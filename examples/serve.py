"""A prediction service that follows an alias. It needs no Airflow, Ray or torch-xla.

    python examples/serve.py delay@production --store s3://mlops/store
    curl localhost:8000 --data '[{"carrier": "UA", ...}]'

It has no authentication, and listens on loopback only.
"""

import argparse
import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.errors import DataError

log = logging.getLogger("serve")


class Champion:
    """`predictor` is replaced only once the next one has loaded, so that requests never wait for it."""

    def __init__(self, alias, store):
        self.alias, self.store = alias, store
        self.predictor = open_checkpoint(alias, store=store).predictor()

    def follow(self, seconds):
        while True:
            time.sleep(seconds)
            try:
                checkpoint = open_checkpoint(self.alias, store=self.store)
                if checkpoint.uri != self.predictor.checkpoint_uri:
                    self.predictor = checkpoint.predictor()
                    log.info("Now serving %s", checkpoint.uri)
            except Exception:
                log.exception("Cannot follow %s. Still serving %s", self.alias, self.predictor.checkpoint_uri)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        predictor = self.server.champion.predictor
        try:
            frame = predictor.predict(json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0)))))
        except (json.JSONDecodeError, DataError) as error:
            self.answer(400, {"error": str(error).partition("\n")[0]})
        except Exception:
            log.exception("The model failed.")
            self.answer(500, {"error": "The model failed."})
        else:
            rows = json.loads(frame.to_json(orient="records", double_precision=15, date_format="iso"))
            self.answer(200, {"checkpoint_uri": predictor.checkpoint_uri, "predictions": rows})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("alias")
    parser.add_argument("--store", required=True)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--every", type=float, default=30, help="seconds between two looks at the alias")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    champion = Champion(options.alias, options.store)
    threading.Thread(target=champion.follow, args=[options.every], daemon=True).start()
    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        server.champion = champion
        server.serve_forever()
