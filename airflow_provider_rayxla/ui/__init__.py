"""The Training tab and the Models page in Airflow's UI."""
