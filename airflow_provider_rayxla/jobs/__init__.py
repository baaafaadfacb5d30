"""Ray's Jobs API and a job's logs. Needs neither Airflow nor Ray."""
