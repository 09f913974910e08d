"""The differences between the supported versions of Airflow."""

from airflow import __version__ as airflow_version

_IS_3_3 = airflow_version.startswith("3.3.")
#: On 3.3, a task instance's second Required Action still shows the text of the first.
CAN_REPLACE_REQUIRED_ACTION = not _IS_3_3
#: The 3.3 scheduler fails a task that resumes before the executor has reported the deferring worker's exit.
MIN_DEFERRAL_SECONDS = 5 if _IS_3_3 else 0
#: From 3.4, the ``task_instance`` table keeps the rows of earlier tries.
KEEPS_EARLIER_TRIES = not _IS_3_3
#: From 3.4, a region and an index in it identify a mapped task instance or a loop iteration.
HAS_REGIONS = not _IS_3_3
TASK_INDEX_COLUMNS = ("region_id", "region_index") if HAS_REGIONS else ("map_index",)
#: Before 3.4.1, a query parameter of the request can set the ``run_id`` of an audit log row.
LOGS_TRUE_RUN_ID = not airflow_version.startswith(("3.3.", "3.4.0"))
