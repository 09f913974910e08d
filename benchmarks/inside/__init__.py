"""Code that runs inside an Airflow process. ``Testbed.call_in_subprocess`` starts that process."""
