"""Airflow's PostgreSQL database, with a history of the short-lived rows that could contain a canary."""

import json
from collections import defaultdict

from psycopg import sql
from psycopg.rows import dict_row

VIEWS_34 = """
CREATE VIEW current_task AS SELECT *, region_index AS map_index FROM task_instance WHERE working_set;
CREATE VIEW current_xcom AS
    SELECT dag_id, run_id, task_id, map_index, key, value
    FROM xcom_v2 JOIN current_task ON current_task.id = task_instance_id;
"""
VIEWS_33 = """
CREATE VIEW current_task AS SELECT * FROM task_instance;
CREATE VIEW current_xcom AS SELECT * FROM xcom;
"""
HISTORY_SCHEMA = """
CREATE TABLE state_history (
    dag_id text, run_id text, task_id text, map_index int, try_number int, state text
);
CREATE FUNCTION record_state() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO state_history
    VALUES (new.dag_id, new.run_id, new.task_id, new.{map_index}, new.try_number, new.state);
    RETURN NULL;
END $$;
CREATE TRIGGER record_state AFTER UPDATE OF state ON task_instance
    FOR EACH ROW WHEN (new.state IS DISTINCT FROM old.state) EXECUTE FUNCTION record_state();

CREATE TABLE history (location text, content text);
CREATE FUNCTION record_value() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO history VALUES (TG_ARGV[0], to_jsonb(new) ->> TG_ARGV[1]);
    RETURN NULL;
END $$;
CREATE TRIGGER record_value AFTER INSERT OR UPDATE OF kwargs ON "trigger"
    FOR EACH ROW EXECUTE FUNCTION record_value('trigger kwargs', 'kwargs');
CREATE TRIGGER record_value AFTER UPDATE OF next_kwargs ON task_instance
    FOR EACH ROW EXECUTE FUNCTION record_value('trigger events', 'next_kwargs');
CREATE TRIGGER record_value AFTER INSERT OR UPDATE ON task_state_store
    FOR EACH ROW EXECUTE FUNCTION record_value('state store', 'value');
CREATE TRIGGER record_value AFTER INSERT OR UPDATE ON {xcom}
    FOR EACH ROW WHEN (new.key <> 'return_value') EXECUTE FUNCTION record_value('XComs', 'value');
CREATE TRIGGER record_value AFTER INSERT OR UPDATE ON variable
    FOR EACH ROW WHEN (starts_with(new.key, 'sai/v1/line/'))
    EXECUTE FUNCTION record_value('locks', 'val');
"""


class PostgresDatabase:
    def __init__(self, connection):
        self._connection = connection
        connection.autocommit, connection.row_factory = True, dict_row

    def add_views_and_history(self):
        if "xcom_v2" in self._list_tables():
            self._connection.execute(
                VIEWS_34 + HISTORY_SCHEMA.format(xcom="xcom_v2", map_index="region_index")
            )
        else:
            self._connection.execute(VIEWS_33 + HISTORY_SCHEMA.format(xcom="xcom", map_index="map_index"))

    def wait_for_scheduler_pass(self):
        """Return immediately, because the scheduler locks the rows that it processes."""

    def select_rows(self, table, columns="*", **where):
        """Return the rows that match ``where`` as dicts."""
        conditions = " AND ".join(f"{column} = %({column})s" for column in where) or "true"
        return self._connection.execute(f"SELECT {columns} FROM {table} WHERE {conditions}", where).fetchall()

    def dump_texts(self, fernet):
        """Return all rows as text, by location, with trigger kwargs and locks decrypted."""
        texts_by_location = defaultdict(list)
        for row in self.select_rows("history"):
            text = row["content"] or ""
            texts_by_location[row["location"]].append(
                fernet.decrypt(text).decode() if row["location"] in ("trigger kwargs", "locks") else text
            )
        for table in self._list_tables() - {"history"}:
            rows = self._connection.execute(sql.SQL("TABLE {}").format(sql.Identifier(table)))
            texts_by_location[f"table {table}"] = [json.dumps(row, default=str) for row in rows]
        return texts_by_location

    def _list_tables(self):
        return {row["tablename"] for row in self.select_rows("pg_tables", "tablename", schemaname="public")}
