"""What runs as a Ray job. It needs Ray and the ML libraries, and never Airflow."""
