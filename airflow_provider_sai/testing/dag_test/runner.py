"""The ``run_dag`` fixture: calls ``dag.test()`` without retry delays, and collects the results."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from unittest import mock

from airflow.sdk import DAG
from sqlalchemy import select

from airflow_provider_sai._airflow import database, runtime
from airflow_provider_sai.coordination.store import KEY_PREFIX
from airflow_provider_sai.operators.sai import SaiStructuredTaskOperator
from airflow_provider_sai.operators.session import SaiHoldOperator
from airflow_provider_sai.sensors.sai import SaiTurnSensor

from ..emulator.sai_emulator import SaiEmulator
from .airflow_home import BUNDLE_NAME
from .approver import Answers, ScriptedApprover
from .internals import import_airflow_internals
from .results import DagResult, TaskResult
from .xcoms import deserialize_xcom

POLL_INTERVAL_SECONDS = 0.05

type ErrorsByTaskInstance = dict[tuple[str, int], BaseException | None]


class DagRunner:
    def __init__(self, sai: SaiEmulator) -> None:
        self._sai = sai
        self._airflow = import_airflow_internals()
        # Coordination Variables from a previous test refer to the machines of another emulator.
        for key in database.list_variable_keys(KEY_PREFIX):
            database.delete_variable(key)

    def __call__(
        self,
        dag: DAG | Callable[[], DAG] | str | os.PathLike[str],
        dag_id: str | None = None,
        *,
        conf: Mapping[str, Any] | None = None,
        logical_date: datetime | None = None,
        answers: Answers = (),
    ) -> DagResult:
        """
        Run a Dag to completion, in this process, one task at a time. A failed run is returned, not raised.

        :param dag: A Dag, a ``@dag`` function, or the path of a Dag file.
        :param dag_id: Selects the Dag if the file defines several.
        :param conf: The run's conf, which overrides the Dag's params.
        :param logical_date: Defaults to the current time.
        :param answers: Answers to approvals: ``"yes"``, ``"no"``, ``"task"``, an ``Answer``, or None for no
            answer. Pass one value for all approvals, a list in order, or a function of the ``Approval``.
        """
        __tracebackhide__ = True
        approver = ScriptedApprover(self._sai, answers)
        dag = self._load_dag(Path(dag), dag_id) if isinstance(dag, str | os.PathLike) else dag
        dag = dag if isinstance(dag, DAG) else dag()
        self._register_dag(dag)
        with (
            self._skip_delays(),
            approver.patch_approvals(self._airflow.dag_module),
            self._capture_errors() as errors,
        ):
            run = dag.test(logical_date=logical_date or datetime.now(UTC), run_conf=dict(conf or {}))
        if approver.error:
            raise approver.error
        return self._build_result(run, errors)

    def _load_dag(self, path: Path, dag_id: str | None) -> DAG:
        if not path.is_file():
            raise FileNotFoundError(f"The Dag file {path.absolute()} does not exist.")
        dag_bag = self._airflow.DagBag(path.absolute(), safe_mode=False)
        if dag_bag.import_errors:
            raise ImportError(f"{path} failed to load:\n{''.join(dag_bag.import_errors.values())}")
        dags: list[DAG] = [dag for name, dag in dag_bag.dags.items() if dag_id in (None, name)]
        if len(dags) != 1:
            dag_ids = ", ".join(dag_bag.dags) or "none"
            raise LookupError(f"{dag_id=} must select exactly one Dag in {path}. Dag ids: {dag_ids}.")
        return dags[0]

    def _register_dag(self, dag: DAG) -> None:
        # ``dag.test()`` requires a serialized Dag in the database, and only discovers Dags in a bundle.
        dag_bag = self._airflow.DagBag(collect_dags=False, bundle_name=BUNDLE_NAME)
        dag.relative_fileloc = dag.relative_fileloc or Path(dag.fileloc).name
        dag_bag.bag_dag(dag)
        self._airflow.sync_bag_to_db(dag_bag, BUNDLE_NAME, None)

    @contextmanager
    def _skip_delays(self) -> Iterator[None]:
        """Skip retry delays and shorten poll intervals. Timeouts are unchanged."""
        epoch = datetime.fromtimestamp(0, UTC)
        with ExitStack() as exit_stack:
            exit_stack.enter_context(
                mock.patch.object(self._airflow.TaskInstance, "next_retry_datetime", return_value=epoch)
            )
            exit_stack.enter_context(mock.patch.object(runtime, "MIN_RESCHEDULE_SECONDS", 0.5))
            for operator_class in (SaiStructuredTaskOperator, SaiTurnSensor, SaiHoldOperator):
                exit_stack.enter_context(
                    mock.patch.object(
                        operator_class, "build_settings", _limit_poll_interval(operator_class.build_settings)
                    )
                )
            yield

    @contextmanager
    def _capture_errors(self) -> Iterator[ErrorsByTaskInstance]:
        errors: ErrorsByTaskInstance = {}
        run_task = self._airflow.dag_module._run_task

        def run_and_capture_error(*, ti: Any, **options: Any) -> Any:
            result = run_task(ti=ti, **options)
            errors[ti.task_id, ti.map_index] = result and result.error
            return result

        with mock.patch.object(self._airflow.dag_module, "_run_task", run_and_capture_error):
            yield errors

    def _build_result(self, run: Any, errors: ErrorsByTaskInstance) -> DagResult:
        airflow = self._airflow
        with airflow.create_session() as session:
            session.expire_all()
            tasks = [
                TaskResult(
                    task_id=ti.task_id,
                    map_index=ti.map_index,
                    state=ti.state and str(ti.state),
                    tries=ti.try_number,
                    error=errors.get((ti.task_id, ti.map_index)),
                    xcoms=self._read_xcoms(ti, session),
                )
                for ti in run.get_task_instances(session=session)
            ]
            events = select(airflow.AssetEvent).filter_by(source_dag_id=run.dag_id, source_run_id=run.run_id)
            assets = [event.asset.uri for event in session.scalars(events)]
            return DagResult(
                str(run.state), sorted(tasks, key=lambda task: (task.task_id, task.map_index)), assets
            )

    def _read_xcoms(self, ti: Any, session: Any) -> dict[str, Any]:
        query = self._airflow.XComModel.get_many(
            run_id=ti.run_id, dag_ids=ti.dag_id, task_ids=ti.task_id, map_indexes=ti.map_index
        )
        return {xcom.key: deserialize_xcom(xcom.value) for xcom in session.scalars(query)}


def _limit_poll_interval(build_settings: Callable[..., Any]) -> Callable[..., Any]:
    def build_with_short_interval(*args: Any) -> Any:
        settings = build_settings(*args)
        return dataclasses.replace(settings, poll_interval=min(settings.poll_interval, POLL_INTERVAL_SECONDS))

    return build_with_short_interval
