"""Airflow, Ray and S3 on one machine, on loopback only, for the demo and the tests."""
