"""Private Airflow APIs that only the test fixtures use."""

from typing import Any


def import_airflow_internals() -> Any:
    """Import and return the Airflow objects that the ``run_dag`` fixture patches or reads."""
    from types import SimpleNamespace

    from airflow import configuration, settings
    from airflow.dag_processing.bundles.manager import DagBundlesManager
    from airflow.dag_processing.dagbag import DagBag, sync_bag_to_db
    from airflow.models.asset import AssetEvent
    from airflow.models.taskinstance import TaskInstance
    from airflow.models.xcom import XComModel
    from airflow.sdk import configuration as sdk_configuration
    from airflow.sdk import serde
    from airflow.sdk.definitions import dag as dag_module
    from airflow.utils.db import initdb
    from airflow.utils.session import create_session

    return SimpleNamespace(
        configuration=configuration,
        settings=settings,
        DagBundlesManager=DagBundlesManager,
        DagBag=DagBag,
        sync_bag_to_db=sync_bag_to_db,
        AssetEvent=AssetEvent,
        TaskInstance=TaskInstance,
        XComModel=XComModel,
        sdk_configuration=sdk_configuration,
        dag_module=dag_module,
        serde=serde,
        initdb=initdb,
        create_session=create_session,
    )
