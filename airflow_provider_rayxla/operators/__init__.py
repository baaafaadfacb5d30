"""Operators. Each turns its arguments into a spec, and a result into XCom.

Airflow imports these modules each time that it parses a DAG file. So they import planning, execution and the store
inside the methods that run a task, and tests/test_provider.py checks that.
"""
