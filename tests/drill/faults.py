"""Each fault is a function of the round and a random generator. It returns false if it has nothing to hit yet."""

import time
from functools import partial

from tests.drill.services import NODE_CPUS, NODES, descendants, drivers
from tests.support.proxy import CUT, LOSE_REPLY


def _kill_one(processes, chance):
    if processes:
        chance.choice(processes).kill()
    return bool(processes)


def kill_worker(run, chance):
    return _kill_one([process for process, line in descendants() if line[0].startswith("ray::RayTrainWorker")], chance)


def kill_driver(run, chance):
    return _kill_one(list(drivers().values()), chance)


def kill_task(run, chance):
    pids = {task["pid"] for task in run.tasks() if task["state"] == "running"}
    return _kill_one([process for process, _ in descendants() if process.pid in pids], chance)


def kill_node(run, chance):
    ray, name = run.site.ray, chance.choice(NODES)
    ray.kill_node(name)
    time.sleep(chance.uniform(0, 5))
    ray.add_node(name, NODE_CPUS)
    return True


def kill_head(run, chance):
    """The nodes and their workers outlive it for a while. They could not join a new head, and so are replaced."""
    ray = run.site.ray
    ray.kill_node()
    time.sleep(chance.uniform(0, 5))
    for name in NODES:
        ray.kill_node(name)
    ray.launch()
    ray.wait_until_ready()
    for name in NODES:
        ray.add_node(name, NODE_CPUS)
    return True


def kill_component(name, run, chance):
    run.site.airflow.kill(name)
    run.site.airflow.start_component(name)
    return True


def clear(run, chance):
    active = [task["task_id"] for task in run.tasks() if task["state"] in ("running", "deferred")]
    if active:
        run.site.airflow.clear(*run.key, active[0])
    return bool(active)


def disturb(target, answer, run, chance):
    proxy = run.site.proxies[target]
    proxy.fault = lambda method, path: answer(chance)
    time.sleep(chance.uniform(5, 20))
    proxy.heal()
    return True


_ANSWERS = {
    "outage": lambda chance: chance.choice((502, 503, 429)),
    "slow": lambda chance: time.sleep(chance.uniform(0.5, 6)),
    "cut": lambda chance: chance.choice((CUT, LOSE_REPLY, LOSE_REPLY, None)),
}

FAULTS = {
    "worker": kill_worker,
    "node": kill_node,
    "driver": kill_driver,
    "head": kill_head,
    "task": kill_task,
    "triggerer": partial(kill_component, "triggerer"),
    "scheduler": partial(kill_component, "scheduler"),
    "clear": clear,
    **{
        f"{target}-{name}": partial(disturb, target, answer)
        for target in ("dashboard", "S3")
        for name, answer in _ANSWERS.items()
    },
}
