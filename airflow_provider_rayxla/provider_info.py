"""What Airflow reads to discover the provider. Every Airflow process imports this module, so it imports nothing."""

from typing import Any

_PACKAGE = "airflow_provider_rayxla"

_CONNECTION = {
    "connection-type": "ray",
    "hook-name": "Ray",
    "hook-class-name": f"{_PACKAGE}.hooks.ray.RayHook",
    "ui-field-behaviour": {
        "hidden-fields": ["login", "schema"],
        "relabeling": {"host": "Dashboard URL", "password": "Auth token"},
        "placeholders": {"host": "http://ray-head:8265"},
    },
    "conn-fields": {
        "verify": {
            "label": "Verify TLS",
            "description": "true (the default), false, or the path of a CA file.",
            "schema": {"type": ["string", "null"]},
        },
        "public_url": {
            "label": "Public URL",
            "description": "The dashboard's address as a browser sees it. Used for links only.",
            "schema": {"type": ["string", "null"]},
        },
        "headers": {
            "label": "Headers",
            "description": "Headers for every request, as a JSON object.",
            "schema": {"type": ["object", "null"]},
        },
    },
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-rayxla",
        "name": "Ray XLA",
        "description": "Retrain PyTorch Lightning models on Ray and XLA devices.",
        "connection-types": [_CONNECTION],
        "task-decorators": [{"name": "ray", "class-name": f"{_PACKAGE}.decorators.ray.ray_task"}],
        "extra-links": [f"{_PACKAGE}.links.job.RayJobLink", f"{_PACKAGE}.links.mlflow.MlflowLink"],
        "config": {
            "rayxla": {
                "description": "Settings of airflow-provider-rayxla.",
                "options": {
                    "store": {
                        "description": "The default `store` of the operators: an S3 prefix or a shared directory.",
                        "version_added": "0.1.0",
                        "type": "string",
                        "example": "s3://ml/store",
                        "default": None,
                    }
                },
            }
        },
    }
