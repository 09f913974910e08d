"""Run triggers in Airflow's ``TriggerRunner``, without a database."""

import asyncio
import gc
import itertools
import json
import os
import sys
import uuid
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
from airflow.executors.workloads import RunTrigger
from airflow.executors.workloads.task import TaskInstanceDTO
from airflow.jobs.triggerer_job_runner import TriggerRunner
from airflow.models.crypto import get_fernet
from airflow.sdk.log import configure_logging

SerializedTrigger = tuple[str, dict[str, Any]]

_trigger_ids = itertools.count()


def run_triggers(probe: SerializedTrigger, triggers: list[SerializedTrigger], duration: float) -> int:
    """Start ``probe``, then all ``triggers`` at once. Return the bytes allocated by importing their class."""
    probes, workloads = _build_workloads([probe]), _build_workloads(triggers)
    _stub_supervisor(triggers)

    async def run_workloads(runner: TriggerRunner) -> int:
        await _start_triggers(runner, probes)
        await asyncio.sleep(0.1)
        # Airflow imports a trigger's module on the event loop. That is a stall, but not a per-trigger cost.
        initial_rss = psutil.Process().memory_info().rss
        runner.get_trigger_by_classpath(workloads[0].classpath)
        import_bytes = psutil.Process().memory_info().rss - initial_rss
        await asyncio.gather(_start_triggers(runner, workloads), asyncio.sleep(duration + 0.5))
        ended = [details["task"] for details in runner.triggers.values() if details["task"].done()]
        if ended or runner.failed_triggers:
            raise RuntimeError(
                f"A trigger ended early: {[*runner.events, *runner.failed_triggers, *ended][0]}"
            )
        return import_bytes

    return _run_in_triggerer_context(run_workloads(TriggerRunner()))


def run_rounds(rounds: list[list[SerializedTrigger]]) -> list[dict[str, float]]:
    """Run each round of triggers to completion, and return the process's resource usage after each."""

    async def run_round(runner: TriggerRunner, triggers: list[SerializedTrigger]) -> dict[str, float]:
        await _start_triggers(runner, _build_workloads(triggers))
        await asyncio.wait([details["task"] for details in runner.triggers.values()])
        await runner.cleanup_finished_triggers()
        statuses = [entry.event.payload["status"] for entry in runner.events]
        if statuses != ["succeeded"] * len(triggers):
            raise RuntimeError(
                f"Not every trigger reported status 'succeeded': {list(runner.failed_triggers)[:1]}"
            )
        runner.events.clear()
        gc.collect()
        return {
            "memory_mib": psutil.Process().memory_info().rss / 2**20,
            "allocated_blocks": sys.getallocatedblocks(),
            "open_sockets": len(psutil.Process().net_connections()),
        }

    async def run_all_rounds(runner: TriggerRunner) -> list[dict[str, float]]:
        return [await run_round(runner, triggers) for triggers in rounds]

    _stub_supervisor(rounds[0])
    return _run_in_triggerer_context(run_all_rounds(TriggerRunner()))


def _stub_supervisor(triggers: list[SerializedTrigger]) -> None:
    """Stub the supervisor. Without one, writing a machine lock would import and use the database layer."""
    if "ticket" in triggers[0][1]:
        from airflow.sdk.execution_time import task_runner

        task_runner.SUPERVISOR_COMMS = SimpleNamespace(send=lambda request: None)


def _run_in_triggerer_context[T](coroutine: Coroutine[Any, Any, T]) -> T:
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "client"
    configure_logging(json_output=True, output=Path(os.devnull).open("wb"))  # noqa: SIM115
    gc.freeze()
    return asyncio.new_event_loop().run_until_complete(coroutine)


async def _start_triggers(runner: TriggerRunner, workloads: Iterable[RunTrigger]) -> None:
    runner.to_create.extend(workloads)
    # Airflow starts one trigger per two loop iterations, so an overloaded peer would never reach 1,000.
    async with asyncio.TaskGroup() as task_group:
        while runner.to_create:
            task_group.create_task(_create_triggers(runner))
            await asyncio.sleep(0.02)


async def _create_triggers(runner: TriggerRunner) -> None:
    # create_triggers yields between checking the queue and popping it, so another task can empty it.
    with suppress(IndexError):
        await runner.create_triggers()


def _build_workloads(triggers: list[SerializedTrigger]) -> list[RunTrigger]:
    return [_build_workload(next(_trigger_ids), *trigger) for trigger in triggers]


def _build_workload(trigger_id: int, classpath: str, kwargs: dict[str, Any]) -> RunTrigger:
    ti = TaskInstanceDTO(
        id=uuid.uuid4(),
        dag_version_id=uuid.uuid4(),
        dag_id="load",
        run_id="run",
        task_id="work",
        map_index=trigger_id,
        try_number=1,
        queue="default",
        pool_slots=1,
        priority_weight=1,
    )
    encrypted_kwargs = get_fernet().encrypt(json.dumps(kwargs).encode()).decode()
    return RunTrigger(id=trigger_id, classpath=classpath, encrypted_kwargs=encrypted_kwargs, ti=ti)
