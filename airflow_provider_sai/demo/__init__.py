"""A temporary Airflow deployment on loopback, and the demo that runs in it."""

from airflow_provider_sai.demo.home import AirflowHome, find_free_port
from airflow_provider_sai.demo.local_airflow import LocalAirflow
from airflow_provider_sai.demo.rest import RestApi

__all__ = ["AirflowHome", "LocalAirflow", "RestApi", "find_free_port"]
