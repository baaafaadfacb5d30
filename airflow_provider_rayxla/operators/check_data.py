"""Checking new data against earlier data."""

from collections.abc import Sequence
from typing import Any, ClassVar

from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_rayxla.execution import xcom
from airflow_provider_rayxla.execution.failures import as_task_failure
from airflow_provider_rayxla.operators.store_base import BaseStoreOperator
from airflow_provider_rayxla.planning.arguments import Arguments, as_choice
from airflow_provider_rayxla.protocol.codec import Json, to_json
from airflow_provider_rayxla.protocol.errors import AnomalyError

_REPORT_KEY = "rayxla_check"
_MOST_IN_XCOM, _MOST_IN_MESSAGE = 100, 10


class CheckDataOperator(BaseStoreOperator):
    """Compares each new file of a dataset or a prediction with the files before it. It needs no cluster.

    Returns `summary`, `files_checked`, `anomaly_count` and the first 100 `anomalies`. Each anomaly has a `source`, a
    `column` (null for the file as a whole), a `reason` and the file's `id`.

    :param data: The result of a preprocessing task or of a prediction.
    :param reference: A dataset, checkpoint or alias [to compare with](data-checks.md#what-is-compared). `None` takes a
        prediction's own model, or the last dataset that this task let through.
    :param ignore: Columns that are not checked.
    :param on_anomaly: Whether an anomaly should `fail` the task, `skip` it, or only `warn`.
    :param accept_files: Names or ids of files that [a person has accepted](data-checks.md#when-a-file-is-flagged).
    """

    template_fields: Sequence[str] = (
        *("data", "reference", "ignore", "on_anomaly", "accept_files", *BaseStoreOperator.template_fields),
    )
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(("data", "reference"), "json")

    def __init__(
        self,
        *,
        data: Any,
        reference: Any = None,
        ignore: str | Sequence[str] | None = None,
        on_anomaly: str = "fail",
        accept_files: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.data = data
        self.reference = reference
        self.ignore = ignore
        self.on_anomaly = on_anomaly
        self.accept_files = accept_files

    def execute(self, context: Any) -> Json:
        from airflow_provider_rayxla.execution.task_instance import describe_task
        from airflow_provider_rayxla.planning.check_data import DataCheck

        with as_task_failure(context):
            action = as_choice("on_anomaly", self.on_anomaly, ("fail", "skip", "warn"))
            check = DataCheck(self.open_store(), Arguments(self), describe_task(context))
            outcome, self._reads = check.run(), check.reads
            anomalies = [xcom.masked(to_json(anomaly)) for anomaly in outcome.anomalies[:_MOST_IN_XCOM]]
            counts = {"anomaly_count": len(outcome.anomalies), "files_checked": outcome.files_checked}
            result = {"anomalies": anomalies, **counts, "summary": outcome.summary}
            xcom.push(context, _REPORT_KEY, {**result, "charts": list(map(to_json, outcome.charts))})
            self.log.info("[rayxla] %s", outcome.summary)
            for anomaly in outcome.anomalies:
                self.log.warning("[rayxla] %s", anomaly.reason)
            if not anomalies or action == "warn":
                check.note_passed()
                return self.returning(context, result)
            context["ti"].xcom_push("anomalies", anomalies)
            ids = " ".join(dict.fromkeys(anomaly["id"] for anomaly in anomalies[:_MOST_IN_MESSAGE]))
            message = "\n".join(
                [
                    *(anomaly["reason"] for anomaly in anomalies[:_MOST_IN_MESSAGE]),
                    f"{outcome.summary} Correct or remove them. If they are right, run `rayxla accept {ids}` and clear "
                    "this task, or give it those ids as accept_files.",
                ]
            )
            raise AirflowSkipException(message) if action == "skip" else AnomalyError(message)
