"""What runs as a Ray job. It needs Ray and the ML libraries, and never Airflow."""

import os

from airflow_provider_rayxla.protocol.tracking import LOCAL_RUN

# Every process of a job imports this package before any of the user's code.
if LOCAL_RUN in os.environ:
    from airflow_provider_rayxla.upstream.mlflow_guard import keep_mlflow_local

    keep_mlflow_local()
