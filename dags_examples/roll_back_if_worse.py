"""Score the champion when late labels arrive, and go back if its predecessor is surely better on them."""

from airflow.sdk import DAG, task

from airflow_provider_rayxla import (
    CheckDataOperator,
    RayPreprocessOperator,
    RayXLAEvaluateOperator,
    RollbackModelOperator,
    model_asset,
)

MODEL = model_asset("delay", "production")
defaults = {"device": "{{ params.device }}", "deferrable": True}

with DAG("roll_back_if_worse", schedule="@daily", params={"device": "xla-cpu"}, default_args=defaults):
    # No transform is needed here, since each model prepares the rows in its own way.
    labelled = RayPreprocessOperator(task_id="labelled", source={"test": "s3://raw/labelled/"}).output

    @task(inlets=[MODEL], multiple_outputs=True)
    def latest_promotion(inlet_events=None):
        event = inlet_events[MODEL][-1].extra
        # After a rollback, or a first promotion, there is nothing to go back to.
        before = event["previous_checkpoint_uri"] if event["action"] == "promote" else None
        return {"champion": event["checkpoint_uri"], "before": before}

    models = latest_promotion()
    scores = RayXLAEvaluateOperator(
        task_id="score", checkpoint=models["champion"], baseline=models["before"], dataset=labelled
    )

    # Damaged labels must not cause a rollback.
    CheckDataOperator(task_id="check", data=labelled) >> scores

    @task.short_circuit
    def has_got_worse(result):
        interval = (result["difference_intervals"] or {}).get("test_auc")
        return interval is not None and interval[1] < 0

    has_got_worse(scores.output) >> RollbackModelOperator(task_id="roll_back", model_name="delay", hold=True)
