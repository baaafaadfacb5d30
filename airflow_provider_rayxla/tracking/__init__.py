"""Mirroring the store to an MLflow server. It runs in Airflow, so the server's credentials never reach the cluster.

The store stays the truth. Each step compares it with what MLflow has and sends the difference, so any step can be
repeated, and a later one catches up after an outage.

- `client` speaks MLflow's REST API, and `limits` makes names and batches fit it.
- `runs` mirrors a training and its evaluations, with the values that `logged` reads from the store.
- `registry` mirrors an alias.
"""
