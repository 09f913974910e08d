"""Helpers that depend on neither Sai nor Airflow."""
