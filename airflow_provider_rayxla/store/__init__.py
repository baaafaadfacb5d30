"""The formats and rules of everything that is stored. Runs on both sides, without Airflow or Ray."""
