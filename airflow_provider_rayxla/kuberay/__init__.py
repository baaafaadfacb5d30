"""A Ray cluster that KubeRay makes for one DAG run."""
