"""Run a Dag in a test, with a temporary Airflow home and database."""
