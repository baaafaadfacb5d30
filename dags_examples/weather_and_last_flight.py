"""Predict flight delays from the weather at departure, and from how late the same plane's last flight was."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_rayxla import RayPreprocessOperator, RayXLAPredictOperator, RayXLATrainOperator

FLIGHTS = "s3://raw/flown/"
defaults = {"working_dir": "late_planes", "device": "{{ params.device }}", "deferrable": True}

with DAG("weather_and_last_flight", schedule="@daily", params={"device": "xla-cpu"}, default_args=defaults):
    data = RayPreprocessOperator(
        task_id="preprocess",
        source=FLIGHTS,
        # Each flight gets its airport's latest report that is not after its departure.
        joins=[
            {
                "source": "s3://raw/weather/",
                "on": "origin",
                "as_of": "time_hour",
                "read_options": {"columns": ["wind_speed", "precip", "visib"]},
            }
        ],
        group_by="tailnum",
        order_by=["time_hour", "minute"],
        lookback=timedelta(days=2),
        fit="plane_features:fit",
        transform="plane_features:encode",
        # The columns above are always needed. `arr_delay` is needed only in the history.
        feature_columns=["hour"],
        splits={"train": 0.9, "val": 0.1},
    ).output

    trained = RayXLATrainOperator(
        task_id="train",
        model="plane_model:LateModel",
        dataset=data,
        global_batch_size=512,
        trainer_kwargs={"max_epochs": 3},
    ).output

    # The task reads the weather as it is now, and fails if that does not reach the coming flights.
    RayXLAPredictOperator(
        task_id="predict",
        checkpoint=trained,
        source="s3://raw/coming/",
        history=FLIGHTS,
        keep_columns=["carrier", "flight"],
    )
