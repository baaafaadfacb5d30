"""Submitting, watching and stopping Ray jobs. Needs neither Airflow nor Ray."""
