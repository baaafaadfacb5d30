"""What each worker of a check does. The training is that of any training job."""

import secrets
from dataclasses import replace

import ray
import torch

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.checkpoints.runs import Run
from airflow_provider_rayxla.cluster.check import model, operations, verdicts
from airflow_provider_rayxla.cluster.check.training import Trainings
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.cluster.runtime.node import this_node
from airflow_provider_rayxla.cluster.train import worker as training
from airflow_provider_rayxla.cluster.train.payload import Payload
from airflow_provider_rayxla.distributed import control, process
from airflow_provider_rayxla.protocol.check import CheckSpec
from airflow_provider_rayxla.protocol.errors import RayXLAError, StoreAccessError, name_some
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.datasets.dataset import Dataset
from airflow_provider_rayxla.store.root import Store


def _passed(link: Link, step: str, text: str) -> None:
    if link.rank == 0:
        ray.get(link.post("passed", (step, text)))


def store_problem(storage: Storage, check: CheckSpec) -> str | None:
    probe = f"{check.scratch}/probe-{secrets.token_hex(4)}"
    try:
        # A directory that is not mounted can be written on every node, but lacks what the head wrote.
        if storage.stat(check.findings_uri) is None:
            return "it is not shared with the head"
        storage.write(probe, b"probe")
        if storage.read(probe) != b"probe" or storage.create(probe, b"other"):
            return "the server does not return what was written, or ignores conditional writes"
        storage.delete([probe])
    except RayXLAError as error:
        return error.message
    return None


def _inspect_nodes(link: Link, check: CheckSpec) -> None:
    place, node = process.current(), this_node()
    ray.get(link.post("node", node))
    count = place.group.num_nodes
    _passed(link, "start", f"{place.world_size} worker(s) on {count} node(s) started their devices.")
    first_on_node = place.group.workers[place.rank].local_rank == 0
    problem = store_problem(Storage(), check) if first_on_node else None
    if first_on_node:
        ray.get(link.post("node", replace(node, store=f"FAILED, {problem}" if problem else "can be written and read")))
    if failed := [host for host in control.gather("trying the store", problem and node.host) if host]:
        raise StoreAccessError(f"The store cannot be used from {name_some(failed)}.")
    _passed(link, "store", "The head and every worker's node can use it.")


def _train_whole(link: Link, payload: Payload) -> None:
    result, storage = training.work(link, payload), Storage()
    if result is None:
        return
    _passed(
        link, "train", f"Took {result.step} steps. Gradients were averaged {process.current().gradient_path.value}."
    )
    weight = verdicts.stored_weight(storage, result.last_checkpoint_uri)
    _passed(link, "save", f"The checkpoint ({payload.spec.checkpoint_format}) came back from the store whole.")
    dataset = Dataset.open(storage, str(payload.spec.dataset_uri))
    expected, loss = model.reference(dataset)
    _passed(link, "compare", verdicts.of_weights(weight, expected))
    _passed(link, "validate", verdicts.of_validation(result.metrics, loss, dataset.rows("val")))


def _compare_operations(link: Link) -> None:
    device = process.current().device
    # Without an index, each of these names the device that this worker has made its current one.
    kind = "xla" if device.xla else "cuda" if device.process_group == "nccl" else "cpu"
    sentence = operations.compare(torch.device(kind), device.tolerance)
    control.gather("comparing the operations", None)
    _passed(link, "operations", sentence)


def _resume(link: Link, trainings: Trainings) -> None:
    result, storage = training.work(link, trainings.broken), Storage()
    if result is None:
        return
    last = next(Run(Store(storage, trainings.whole.root), trainings.whole.spec.run_uri).checkpoints())
    uris = result.last_checkpoint_uri, last.uri if isinstance(last, Checkpoint) else last
    weight, expected = (verdicts.stored_weight(storage, uri) for uri in uris)
    _passed(link, "resume", verdicts.of_resume(result.resumed_from_step, weight, expected))


def work(link: Link, trainings: Trainings) -> None:
    _inspect_nodes(link, trainings.check)
    if trainings.check.resumes:
        _resume(link, trainings)
        return
    _train_whole(link, trainings.whole)
    _compare_operations(link)
    link.say(f"Rank {trainings.check.failing_rank} will now raise an error on purpose, which must end this job.")
    training.work(link, trainings.broken)
