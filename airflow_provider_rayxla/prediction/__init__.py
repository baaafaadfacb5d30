"""Prepared rows to predictions, for the prediction job and for services alike. It needs neither Ray nor Airflow."""
