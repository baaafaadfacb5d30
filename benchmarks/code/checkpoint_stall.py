"""One XLA worker that saves after each epoch, in turn the stock way and the operator's way."""

import json
import sys
import tempfile
import time

from one_worker import training_of

from airflow_provider_rayxla.protocol.model import ModelSpec


def main(root, rounds):
    training = training_of(root, ModelSpec("models:Large"), {}, max_epochs=rounds)
    import torch_xla

    from airflow_provider_rayxla.cluster.train.saving import Saving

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
        saving.attempt.publisher.close()

    Saving._save = both_ways
    size = training.store.storage.stat(training.train().checkpoint_uri).size
    print(json.dumps({**times, "size": size}))


main(sys.argv[1], int(sys.argv[2]))
