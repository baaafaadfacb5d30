"""One XLA worker that saves after each epoch, in turn the stock way and the operator's way."""

import json
import sys
import tempfile
import time
from types import SimpleNamespace

from airflow_provider_rayxla.devices.base import Group, Worker
from airflow_provider_rayxla.specs import JobSpec, ModelSpec, Shape, TrainSpec
from airflow_provider_rayxla.xla import process


def main(root, rounds):
    process.assign("xla-cpu", Group((Worker(0),)), 0)
    process.start()
    # Imported late, because torch-xla reads the variables that were just set.
    import torch_xla

    from airflow_provider_rayxla.cluster.train.job import Payload
    from airflow_provider_rayxla.cluster.train.saving import Saving
    from airflow_provider_rayxla.cluster.train.worker import Training

    times, save = {"ours": [], "synchronous": []}, Saving._save

    def both_ways(saving, trainer, **options):
        # Neither is charged for the last step, which is still running.
        torch_xla.sync(wait=True)
        torch_xla.core.xla_model.wait_device_ops()
        with tempfile.NamedTemporaryFile() as file:
            start = time.perf_counter()
            trainer.save_checkpoint(file.name, weights_only=False)
            training.store.storage.upload(file.name, f"{root}/synchronous.ckpt")
            times["synchronous"].append(time.perf_counter() - start)
        start = time.perf_counter()
        save(saving, trainer, **options)
        times["ours"].append(time.perf_counter() - start)
        # As if the next checkpoint were minutes away.
        saving.publisher.close()

    Saving._save = both_ways
    spec = TrainSpec(
        f"{root}/runs/r", Shape("xla-cpu"), ModelSpec("models:Large"), 0, trainer_kwargs={"max_epochs": rounds}
    )
    link = SimpleNamespace(rank=0, **dict.fromkeys(("say", "update", "tick", "fail"), lambda *args, **fields: None))
    training = Training(link, Payload(root, JobSpec("train", "job", {}), spec, {}))
    size = training.store.storage.stat(training.train()["checkpoint_uri"]).size
    print(json.dumps({**times, "size": size}))


main(sys.argv[1], int(sys.argv[2]))
