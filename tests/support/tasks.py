"""Running one operator through the real scheduler."""

from tests.support.waiting import wait_for

FINAL = ("success", "failed", "skipped")


class Task:
    """The one task of a run of a DAG in tests/dags/single_tasks.py. With `retried`, it has one retry."""

    def __init__(self, airflow, operator, *, retried=False, run_id=None, **arguments):
        self.airflow = airflow
        dag_id = getattr(operator, "__name__", operator) + "_retried" * retried
        self.key = dag_id, airflow.trigger(dag_id, arguments, run_id), "task"

    @property
    def instance(self):
        return self.airflow.task_instance(*self.key)

    def xcom(self, key="return_value"):
        return self.airflow.xcom(*self.key, key)

    def log(self, try_number=None):
        return self.airflow.task_log(*self.key, try_number)

    def wait(self, *states, try_number=1, timeout=400):
        def reached():
            instance = self.instance
            return instance["try_number"] >= try_number and instance["state"] in (*states, *FINAL) and instance["state"]

        state = wait_for(reached, f"{self.key} to be {states}", timeout)
        assert state in states, self.log()
        return self

    def clear(self):
        if self.instance["state"] in FINAL:
            # Airflow loses a Clear that comes just as the scheduler ends the run.
            wait_for(lambda: self.airflow.run_state(*self.key[:2]) in FINAL, "the run to end")
        self.airflow.clear(*self.key)

    def result(self, **options):
        return self.wait("success", **options).xcom()

    def error(self, **options):
        return self.wait("failed", **options).xcom("rayxla_error")
