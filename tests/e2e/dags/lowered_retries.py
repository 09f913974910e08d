"""A task whose ``retries`` a test can lower, as an edit to the Dag would."""

import os
from pathlib import Path

from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator

with DAG("lowered_retries", params={"machine_id": ""}):
    SaiStructuredTaskOperator(
        task_id="work",
        message="Do the job.",
        machine_id="{{ params.machine_id }}",
        poll_interval=1,
        retries=2 if Path(os.environ["AIRFLOW_HOME"], "fewer_retries").exists() else 3,
    )
