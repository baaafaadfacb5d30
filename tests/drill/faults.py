"""Each fault is a function of the round and a random generator. It returns false if it has nothing to hit yet."""

import time
from functools import partial

from tests.drill.services import NODE_CPUS, NODES, descendants, drivers
from tests.support.proxy import CUT, LOSE_REPLY
from tests.support.waiting import wait_for

_NOTICE_SECONDS = 8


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
    ray.add_nodes(name, cpus=NODE_CPUS)
    return True


def vanish(run, chance):
    """Unlike a killed node, it closes no connection, so its peers wait for it until Ray gives it up."""
    ray, name = run.site.ray, chance.choice(NODES)
    run.site.network.cut(ray.hosts[name])
    ray.kill_node(name)
    ray.add_nodes(name, cpus=NODE_CPUS)
    return True


def short_partition(run, chance):
    host = run.site.ray.hosts[chance.choice(NODES)]
    run.site.network.cut(host)
    time.sleep(chance.uniform(2, 4))
    run.site.network.heal(host)
    return True


def long_partition(run, chance):
    """The host comes back with its workers alive, after Ray has given it up. Only then is it replaced."""
    ray, name = run.site.ray, chance.choice(NODES)
    run.site.network.cut(ray.hosts[name])
    wait_for(lambda: not ray.node_id(name), "Ray to give the node up", 300)
    run.site.network.heal(ray.hosts[name])
    time.sleep(chance.uniform(2, 10))
    ray.kill_node(name)
    ray.add_nodes(name, cpus=NODE_CPUS)
    return True


def drain(run, chance):
    ray, name = run.site.ray, chance.choice(NODES)
    ray.drain(name, _NOTICE_SECONDS)
    time.sleep(_NOTICE_SECONDS)
    ray.kill_node(name)
    ray.add_nodes(name, cpus=NODE_CPUS)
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
    ray.add_nodes(*NODES, cpus=NODE_CPUS)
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
    "vanished-host": vanish,
    "short-partition": short_partition,
    "long-partition": long_partition,
    "drain": drain,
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
