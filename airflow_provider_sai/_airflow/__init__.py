"""Every use of Airflow's private API."""
