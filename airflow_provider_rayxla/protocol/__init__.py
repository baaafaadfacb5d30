"""The messages that pass between Airflow and a job or are kept in the store, as dataclasses that convert to JSON."""
