"""One run of the DAG, with faults at random moments. The seed alone decides a round's plan."""

import random
import threading
import time
import uuid
from contextlib import suppress

import psutil

from tests.drill.faults import FAULTS
from tests.drill.services import drivers
from tests.support.waiting import wait_for

# A moment is a stage of the run and up to so many seconds after it began. Most faults come while training takes steps.
STAGES = {"preprocess": 7, "train": 15, "steps": 7, "promote": 0.5}
WEIGHTS = (2, 1, 5, 1)
FAULTS_PER_ROUND = 2
IN_STEPS = ("worker", "vanished-host", "short-partition", "long-partition", "drain")


def plan(seed):
    """The mode, and `(stage, seconds, fault)` in order. Any nine seeds from a multiple of nine have every fault."""
    deal, place = divmod(seed, len(FAULTS) // FAULTS_PER_ROUND)
    deck = random.Random(deal).sample(list(FAULTS), len(FAULTS))
    chance, names = random.Random(seed), deck[FAULTS_PER_ROUND * place :][:FAULTS_PER_ROUND]
    moments = []
    for name in names:
        stage = "steps" if name in IN_STEPS else chance.choices(list(STAGES), WEIGHTS)[0]
        stage = "train" if (name, stage) == ("driver", "promote") else stage
        moments.append((stage, chance.uniform(0, STAGES[stage]), name))
    mode = "blocking" if "task" in names else "deferred" if "triggerer" in names else None
    in_order = sorted(moments, key=lambda moment: (list(STAGES).index(moment[0]), moment[1]))
    return mode or chance.choice(("blocking", "deferred")), in_order


class Round:
    def __init__(self, site, mode):
        name = uuid.uuid4().hex[:8]
        self.site, self.store, self.steps = site, f"s3://mlops/{name}", site.folder / f"steps-{name}"
        self.key = mode, site.airflow.trigger(mode, {"store": self.store, "steps": str(self.steps)})
        self.together, self.done = set(), []

    def tasks(self):
        return self.site.airflow.task_instances(*self.key)

    def ended(self):
        return self.site.airflow.run_state(*self.key) in ("success", "failed")

    def _reached(self, stage):
        if stage == "steps":
            return self.steps.exists()
        return any(task["task_id"] == stage and task["state"] not in (None, "scheduled") for task in self.tasks())

    def _watch_drivers(self, stop):
        while not stop.wait(0.5):
            jobs = [job for job in drivers() if job.startswith(f"{self.key[0]}-")]
            tasks = [job.split("-")[1] for job in jobs]
            self.together.update(job for job, task in zip(jobs, tasks, strict=True) if tasks.count(task) > 1)

    def _inject(self, stage, seconds, name, chance):
        wait_for(lambda: self._reached(stage) or self.ended(), f"the stage {stage}", 900)
        time.sleep(seconds)
        while not self.ended():
            with suppress(psutil.NoSuchProcess):
                if FAULTS[name](self, chance):
                    self.done.append(f"{name} at {stage}+{seconds:.1f}")
                    return
            time.sleep(0.25)
        self.done.append(f"({name} came too late)")

    def play(self, moments, seed):
        stop, chance = threading.Event(), random.Random(seed)
        threading.Thread(target=self._watch_drivers, args=(stop,), daemon=True).start()
        try:
            for moment in moments:
                self._inject(*moment, chance)
            wait_for(self.ended, "the run to end", 900, interval=1)
        finally:
            stop.set()
