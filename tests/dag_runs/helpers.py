"""Task builders and store accessors shared by the tests that run Dags."""

from contextlib import contextmanager

from cryptography.fernet import Fernet
from sqlalchemy import event, text

from airflow_provider_sai import SaiStructuredTaskOperator
from airflow_provider_sai._airflow import database


def create_task(task_id, **arguments):
    """Create a Sai task whose message is its ``task_id``."""
    return SaiStructuredTaskOperator(task_id=task_id, message=task_id, **arguments)


def list_lock_keys():
    return database.list_variable_keys("sai/v1/line/claims/")


def write_with_other_fernet_key(key, value):
    database.write_variable(key, "", "")
    ciphertext = Fernet(Fernet.generate_key()).encrypt(value.encode()).decode()
    with database.open_session() as session:
        update = text("UPDATE variable SET val = :val, is_encrypted = 1 WHERE key = :key")
        session.execute(update, {"val": ciphertext, "key": key})


@contextmanager
def record_statements(engine):
    """Yield a list that receives each SQL statement that ``engine`` executes."""
    statements = []

    def record_statement(connection, cursor, statement, *args):
        statements.append(statement)

    event.listen(engine, "before_cursor_execute", record_statement)
    try:
        yield statements
    finally:
        event.remove(engine, "before_cursor_execute", record_statement)


def list_writes(statements):
    return [statement for statement in statements if not statement.startswith(("SELECT", "BEGIN"))]
