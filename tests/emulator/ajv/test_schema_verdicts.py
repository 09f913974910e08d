"""
Compare the emulator's JSON Schema verdicts with those of the latest Ajv, which is installed from npm.

Each schema is tested without ``$schema`` and with that of each draft. ``validate.mjs`` has Ajv's options.

The cases omit these intentional differences. The emulator:

- rejects an invalid subschema that Ajv optimizes away, such as the ``if`` of an always-valid ``then``;
- ignores an unknown ``$schema``, because Sai may have registered more metaschemas;
- compares numbers exactly, where Ajv rounds them to 64-bit floats;
- follows the specification for a ``$dynamicRef`` to a non-root anchor, which Ajv only partly supports.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from airflow_provider_sai.testing.emulator.output.schemas import InvalidSchemaError, compile_schema
from tests.e2e.harness.servers import provide_programs

from .edge_cases import INSTANCES, SCHEMAS_BY_GROUP
from .random_schemas import generate_schemas

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ajv")]

NPM_PACKAGES = ["ajv@latest", "ajv-draft-04@latest", "re2js@latest"]
TIMEOUT_SECONDS = 300
DECLARATION_BY_DIALECT = {
    "undeclared": {},
    "draft-04": {"$schema": "http://json-schema.org/draft-04/schema#"},
    "draft-07": {"$schema": "http://json-schema.org/draft-07/schema#"},
    "2019-09": {"$schema": "https://json-schema.org/draft/2019-09/schema"},
    "2020-12": {"$schema": "https://json-schema.org/draft/2020-12/schema"},
}
SCHEMAS_BY_DIALECT_AND_GROUP = {
    (dialect, group): [declaration | schema for schema in schemas]
    for seed, (dialect, declaration) in enumerate(DECLARATION_BY_DIALECT.items())
    for group, schemas in (SCHEMAS_BY_GROUP | {"random": generate_schemas(seed, schema_count=300)}).items()
}


@pytest.fixture(scope="module")
def ajv_verdicts():
    """Ajv's verdicts for every schema, keyed by the schema's JSON."""
    schemas = [schema for schemas in SCHEMAS_BY_DIALECT_AND_GROUP.values() for schema in schemas]
    cases = [{"schema": schema, "instances": INSTANCES} for schema in schemas]
    with provide_programs("node", "npm") as (programs, directory):
        # npm's shebang finds node on PATH.
        search_path = os.pathsep.join([str(Path(programs["node"]).parent), *os.get_exec_path()])
        options = {"cwd": directory, "env": os.environ | {"PATH": search_path}, "timeout": TIMEOUT_SECONDS}
        flags = ["--prefix", directory, "--cache", directory / "cache", "--ignore-scripts", "--no-audit"]
        subprocess.run([programs["npm"], "install", *flags, *NPM_PACKAGES], check=True, **options)
        script_path = shutil.copy(Path(__file__).with_name("validate.mjs"), directory)
        output = subprocess.check_output(
            [programs["node"], script_path], input=json.dumps(cases), text=True, **options
        )
    return dict(zip(map(json.dumps, schemas), json.loads(output), strict=True))


def get_emulator_verdicts(schema):
    """Return None if the emulator rejects ``schema``, and otherwise the validity of each instance."""
    try:
        compiled_schema = compile_schema(json.dumps(schema))
    except InvalidSchemaError:
        return None
    return [not compiled_schema.get_errors(instance) for instance in INSTANCES]


def describe_mismatch(schema, expected, actual):
    if expected is None or actual is None:
        return (
            f"{json.dumps(schema)}: only {'Ajv' if expected is None else 'the emulator'} rejects the schema"
        )
    index = next(index for index in range(len(INSTANCES)) if expected[index] != actual[index])
    return f"{json.dumps(schema)}: Ajv returns {expected[index]} for {json.dumps(INSTANCES[index])}"


@pytest.mark.parametrize(("dialect", "group"), SCHEMAS_BY_DIALECT_AND_GROUP)
def test_emulator_verdicts_equal_ajv_verdicts(ajv_verdicts, dialect, group):
    mismatches = []
    for schema in SCHEMAS_BY_DIALECT_AND_GROUP[dialect, group]:
        expected, actual = ajv_verdicts[json.dumps(schema)], get_emulator_verdicts(schema)
        if actual != expected:
            mismatches.append(describe_mismatch(schema, expected, actual))
    assert not mismatches, "\n".join(mismatches)


@pytest.mark.parametrize("dialect", DECLARATION_BY_DIALECT)
def test_random_schemas_produce_both_valid_and_invalid_instances(ajv_verdicts, dialect):
    verdict_lists = [
        ajv_verdicts[json.dumps(schema)] for schema in SCHEMAS_BY_DIALECT_AND_GROUP[dialect, "random"]
    ]
    selective_count = sum(set(verdicts or ()) == {True, False} for verdicts in verdict_lists)
    assert selective_count > len(verdict_lists) / 4
