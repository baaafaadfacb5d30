"""Undo a promotion from the UI. Triggering this DAG shows a form."""

from airflow.sdk import DAG, Param

from airflow_provider_rayxla import RollbackModelOperator

form = {
    "model": Param("delay", type="string", title="Model"),
    "alias": Param("production", type="string", title="Alias"),
    "version": Param(None, type=["integer", "null"], title="Version", description="Empty: the previous champion."),
    "hold": Param(True, type="boolean", title="Hold", description="Promote nothing until release_hold=True."),
}

with DAG("roll_back", params=form):
    RollbackModelOperator(
        task_id="roll_back",
        model_name="{{ params.model }}",
        alias="{{ params.alias }}",
        to_version="{{ params.version }}",
        hold="{{ params.hold }}",
    )
