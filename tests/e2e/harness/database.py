import sqlite3
from contextlib import closing, contextmanager

from tests.e2e.harness.poll import wait_until

# Airflow 3.4 renamed map_index, keeps earlier tries in task_instance, and links each XCom to a try.
VIEWS_34 = """
CREATE VIEW current_task AS SELECT rowid, *, region_index AS map_index FROM task_instance WHERE working_set;
CREATE VIEW current_xcom AS
    SELECT xcom_v2.rowid AS rowid, dag_id, run_id, task_id, map_index, key, value
    FROM xcom_v2 JOIN current_task ON current_task.id = task_instance_id;
"""
VIEWS_33 = """
CREATE VIEW current_task AS SELECT rowid, * FROM task_instance;
CREATE VIEW current_xcom AS SELECT rowid, * FROM xcom;
"""

# Polling would miss short-lived states and rows, so database triggers record them.
HISTORY_SCHEMA = """
CREATE TABLE state_history (dag_id, run_id, task_id, map_index, try_number, state);
CREATE TRIGGER record_state AFTER UPDATE OF state ON task_instance WHEN new.state IS NOT old.state BEGIN
    INSERT INTO state_history
    VALUES (new.dag_id, new.run_id, new.task_id, new.{map_index}, new.try_number, new.state);
END;

CREATE TABLE trigger_history (classpath, kwargs);
CREATE TRIGGER record_trigger AFTER INSERT ON "trigger" BEGIN
    INSERT INTO trigger_history VALUES (new.classpath, new.kwargs);
END;

CREATE TABLE state_store_history (dag_id, run_id, value);
CREATE TRIGGER record_state_store_insert AFTER INSERT ON task_state_store BEGIN
    INSERT INTO state_store_history VALUES (new.dag_id, new.run_id, new.value);
END;
CREATE TRIGGER record_state_store_update AFTER UPDATE ON task_state_store BEGIN
    INSERT INTO state_store_history VALUES (new.dag_id, new.run_id, new.value);
END;

CREATE TABLE resume_history (dag_id, run_id, next_kwargs);
CREATE TRIGGER record_resume AFTER UPDATE OF next_kwargs ON task_instance WHEN new.next_kwargs NOT NULL BEGIN
    INSERT INTO resume_history VALUES (new.dag_id, new.run_id, new.next_kwargs);
END;
"""


def _disable_trigger_id_reuse(connection):
    """
    Recreate the empty ``trigger`` table with AUTOINCREMENT, so that ids are unique as in PostgreSQL.

    SQLite reuses the id of a deleted row. If one task defers while another is cleared, the triggerer detects
    no change, so it continues the old trigger and never starts the new one.
    """
    rows = connection.execute("SELECT sql FROM sqlite_master WHERE tbl_name = 'trigger' ORDER BY type DESC")
    schema = ";".join(sql for (sql,) in rows)
    assert "PRIMARY KEY (id)" in schema
    schema = schema.replace("PRIMARY KEY (id)", "PRIMARY KEY (id AUTOINCREMENT)")
    connection.executescript(f'DROP TABLE "trigger"; {schema}')


class Database:
    """Direct access to Airflow's SQLite database, which uses much less CPU than polling the REST API."""

    def __init__(self, path):
        self.path = path

    @contextmanager
    def connect(self):
        with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
            yield connection

    def add_views_and_history(self):
        with self.connect() as connection:
            _disable_trigger_id_reuse(connection)
            if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'xcom_v2'").fetchone():
                connection.executescript(VIEWS_34 + HISTORY_SCHEMA.format(map_index="region_index"))
            else:
                connection.executescript(VIEWS_33 + HISTORY_SCHEMA.format(map_index="map_index"))

    def wait_for_scheduler_pass(self):
        """SQLite locks no rows, so the scheduler's current pass may act on rows that it loaded earlier."""

        def get_heartbeats():
            return self.select_rows("job", "latest_heartbeat", job_type="SchedulerJob")

        initial_heartbeats = get_heartbeats()
        wait_until(lambda: get_heartbeats() != initial_heartbeats, "the next scheduler heartbeat")

    def delete_run(self, run):
        """Delete a run's rows without the API server, so that no listener is called."""
        run_filter = "dag_id = :dag_id AND run_id = :run_id"
        with self.connect() as connection:
            # SQLite reuses the run's id, so a later run would inherit any state and XComs that remain.
            connection.execute("PRAGMA foreign_keys = ON")
            trigger_ids = f"SELECT trigger_id FROM task_instance WHERE {run_filter}"
            connection.execute(f'DELETE FROM "trigger" WHERE id IN ({trigger_ids})', run.key)
            for table in ("task_instance", "dag_run"):
                connection.execute(f"DELETE FROM {table} WHERE {run_filter}", run.key)

    def select_rows(self, table, columns="*", **where):
        """Return the rows that match ``where`` as dicts, in insertion order."""
        conditions = " AND ".join(f"{column} = :{column}" for column in where) or "true"
        with self.connect() as connection:
            connection.row_factory = sqlite3.Row
            query = f'SELECT {columns} FROM "{table}" WHERE {conditions} ORDER BY rowid'
            return [dict(row) for row in connection.execute(query, where)]
