"""The Sai API: HTTP, models, errors and connection settings. Nothing here imports Airflow."""
