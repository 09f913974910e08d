"""One try of a task, as a state machine. Nothing here imports Airflow."""
