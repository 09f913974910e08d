"""
Read a bank balance, with a manual takeover when the bank requires a verification code.

Sai is blocked at the sign-in. The task keeps its lock on the computer, and a request appears under
**Required Actions**. Open its link to the live screen, enter any code, and press **Carry on**.
"""

from datetime import timedelta
from decimal import Decimal

from airflow.sdk import DAG
from pydantic import BaseModel

from airflow_provider_sai import SaiStructuredTaskOperator


class Balance(BaseModel):
    account: str
    closing_balance: Decimal


with DAG("sign_in", doc_md=__doc__, schedule=None, tags=["sai"]):
    SaiStructuredTaskOperator(
        task_id="read_balance",
        message="Sign in to the bank's portal, and read yesterday's closing balance of the main account.",
        output_schema=Balance,
        on_blocked="ask",
        approval_timeout=timedelta(minutes=30),
        record_trajectory=True,
    )
