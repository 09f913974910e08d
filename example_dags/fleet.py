"""Track a batch of parcels on three computers. Each task is queued and runs on the first idle one."""

from typing import Any, Literal

from airflow.sdk import DAG, task
from pydantic import BaseModel

from airflow_provider_sai import SaiStructuredTaskOperator


class Parcel(BaseModel):
    number: str
    status: Literal["in transit", "delivered", "held"]


@task
def open_parcels(params: dict[str, Any]) -> list[dict[str, str]]:
    return [{"number": number} for number in params["parcels"]]


@task
def held(parcels: list[dict[str, str]]) -> list[str]:
    return [parcel["number"] for parcel in parcels if parcel["status"] == "held"]


with DAG(
    "fleet",
    doc_md=__doc__,
    schedule=None,
    params={"parcels": [f"PX-{number}" for number in range(4101, 4107)]},
    tags=["sai"],
):
    track = SaiStructuredTaskOperator.partial(
        task_id="track",
        message="Look up the parcel {{number}} in the carrier's portal and report its status.",
        output_schema=Parcel,
        machine_id=["m1", "m2", "m3"],
        map_index_template="{{ task.inputs.number }}",
        safe_to_repeat=True,
        retries=2,
    ).expand(inputs=open_parcels())
    held(track.output)
