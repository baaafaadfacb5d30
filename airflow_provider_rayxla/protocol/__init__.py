"""All that crosses between Airflow and a job, or is kept in the store: plain dataclasses that travel as JSON."""
