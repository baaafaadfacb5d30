"""`CheckDataOperator` without Airflow's services."""

from airflow_provider_rayxla import CheckDataOperator
from tests.released.task_instance import TaskInstance


class Checker:
    """`xcom` has what the last try pushed."""

    def __init__(self, preprocess):
        self.preprocess, self.xcom = preprocess, {}

    def __call__(self, data, reference=None, **arguments):
        operator = CheckDataOperator(
            task_id="check", data=data, reference=reference, **self.preprocess.defaults, **arguments
        )
        operator.store_connection.storage = self.preprocess.storage
        instance = TaskInstance(self.preprocess.folder, "run")
        self.xcom = instance.xcom
        return instance.execute(operator)

    def anomalies(self, data, reference=None, **arguments):
        """Each as its file's own name and its column."""
        found = self(data, reference, on_anomaly="warn", **arguments)["anomalies"]
        return [(anomaly["source"].rpartition("/")[2], anomaly["column"]) for anomaly in found]
