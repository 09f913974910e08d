"""Emulated Sai accounts that fail 20% of requests."""

from airflow_provider_sai.testing import Readings, SaiEmulator
from tests.chaos.workload import CANARIES, PROGRESS, build_file_content, get_file_path, list_machine_ids

#: Sai's handling of a message for a busy machine is undocumented, so each possibility has an account.
BUSY_MACHINE_MODES = ("wait", "conflict")
PERCENT_BY_FAULT = {
    500: 2,
    503: 3,
    "html": 2,
    429: 2,
    "reset": 3,
    "lost_answer": 4,
    "truncated": 3,
    "hang": 1,
}
# A run compresses hours of real work into ten minutes, so it would exceed the hourly rate limits.
EMULATOR_OPTIONS = {"rate_limits": False, "keep_requests": None, "api_key": CANARIES["key"]}


def create_faulty_account(busy_machine_mode, seed):
    sai = SaiEmulator(
        list_machine_ids(busy_machine_mode),
        readings=Readings(busy_machine=busy_machine_mode),
        seed=seed,
        **EMULATOR_OPTIONS,
    )
    remaining_percent = 100
    for kind, percent in PERCENT_BY_FAULT.items():
        # Each rate applies only to the requests that the previous faults did not affect.
        sai.fault("*", kind, rate=percent / remaining_percent, retry_after=1 if kind == 429 else None)
        remaining_percent -= percent
    return sai


def script_job(sai, job, rng):
    default_script = {
        "when": f"<{job.work_id}>",
        "duration": rng.uniform(2, 12),
        "start_delay": rng.choice([0, 0, 0, 3]),
        "finalizing": rng.choice([0, 2]),
        "progress": [PROGRESS] * 3,
        "output": build_file_receipt if job.kind.has_file else build_receipt,
    }
    if job.kind.has_file:
        sai.add_file(get_file_path(job.work_id), build_file_content(job.work_id))
    if job.kind.first_turn_script:
        sai.script(
            **default_script | job.kind.first_turn_script,
            raw_answer=f"The form rejected {CANARIES['password']}.",
        )
    sai.script(**default_script, times=None)


def build_receipt(turn):
    """Return an output that is unique to ``turn``."""
    return {"job": turn.inputs["job"], "turn": turn.id, "note": CANARIES["output"]}


def build_file_receipt(turn):
    """Return a unique output without a canary, because ``download_failed`` copies it to ``sai_turn``."""
    return {"job": turn.inputs["job"], "turn": turn.id, "file": get_file_path(turn.inputs["job"])}
