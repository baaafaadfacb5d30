"""Tasks whose job a test holds open, and what the cluster says of them."""

import uuid

from tests.support.tasks import Task
from tests.support.waiting import wait_for


class Gated(Task):
    """A task whose job runs until the test opens its gate. Its jobs are found by their metadata, on the cluster."""

    def __init__(self, airflow, cluster, folder, mode, value="the result", **arguments):
        self.cluster, self.mode = cluster, mode
        self.gate = folder / uuid.uuid4().hex
        keywords = {"gate": str(self.gate), "value": value, **arguments.pop("op_kwargs", {})}
        super().__init__(airflow, "gated", op_kwargs=keywords, deferrable=mode == "deferred", **arguments)

    def jobs(self):
        return jobs_of(self.cluster, self)

    def statuses(self):
        return [job["status"] for job in self.jobs()]

    def running(self, try_number=1):
        """Wait until the job's own output has reached the log of this try."""
        wait_for(lambda: "at the gate" in self.log(try_number), f"the {self.mode} task to relay its job's output")
        return self

    def open(self, outcome="succeed"):
        self.gate.with_suffix(".draft").write_text(outcome)
        self.gate.with_suffix(".draft").rename(self.gate)


def jobs_of(cluster, task):
    jobs = cluster.api.get("/api/jobs/").json()
    own = [job for job in jobs if (job["metadata"] or {}).get("airflow_run_id") == task.key[1]]
    return sorted(own, key=lambda job: job["start_time"])
