"""Seeded random schemas, which combine and nest the keywords that the edge cases test separately."""

import random

from .edge_cases import INSTANCES

MAX_DEPTH = 3
PROPERTY_NAMES = ["a", "b", "c"]
TYPE_NAMES = ["null", "boolean", "integer", "number", "string", "array", "object"]
# Omits ``exclusiveMinimum`` and ``exclusiveMaximum``, for which no value is valid in every draft.
VALUES_BY_KEYWORD = {
    "type": [*TYPE_NAMES, ["integer", "string"], ["array", "object", "null"]],
    "const": INSTANCES,
    "enum": [[1, "a"], [None, True, [1]], [{"a": 1}, 1.5]],
    "multipleOf": [0.1, 0.5, 2],
    "pattern": ["^a", r"^\pL$", r"\d"],
    "uniqueItems": [True, False],
    "required": [["a"], ["a", "b"]],
    "dependentRequired": [{"a": ["b"]}],
    **dict.fromkeys(["minimum", "maximum"], (0, 1, 1.5)),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], (0, 1, 2)),
    **dict.fromkeys(["minProperties", "maxProperties"], (0, 1, 2)),
}
# Omits ``contains`` and ``unevaluated*``: in some combinations, Ajv 8.21 violates the specification for them.
SCHEMA_KEYWORDS = ["items", "additionalProperties", "propertyNames", "not"]
SCHEMA_LIST_KEYWORDS = ["allOf", "anyOf", "oneOf", "prefixItems", "items"]
SCHEMA_MAP_KEYWORDS = ["properties", "patternProperties", "dependencies", "dependentSchemas"]


def generate_schemas(seed, schema_count):
    generator = random.Random(seed)
    return [
        generate_schema(generator, depth=0, can_reference=True)
        | {"definitions": {"shared": generate_schema(generator, depth=2, can_reference=False)}}
        for _ in range(schema_count)
    ]


def generate_schema(generator, depth, can_reference):
    schema = {}
    for _ in range(generator.randint(1, 3)):
        schema |= generate_keywords(generator, depth, can_reference)
    if "type" in schema and generator.random() < 0.2:
        schema["nullable"] = True
    return schema


def generate_keywords(generator, depth, can_reference):
    def generate_subschema():
        return generate_schema(generator, depth + 1, can_reference)

    if generator.random() < (depth + 1) / (MAX_DEPTH + 1):
        keyword = generator.choice(list(VALUES_BY_KEYWORD))
        return {keyword: generator.choice(VALUES_BY_KEYWORD[keyword])}
    match generator.choice(["schema", "list", "map", "condition", "tuple", "reference"]):
        case "list":
            subschemas = [generate_subschema() for _ in range(generator.randint(1, 3))]
            return {generator.choice(SCHEMA_LIST_KEYWORDS): subschemas}
        case "map":
            names = generator.sample(PROPERTY_NAMES, generator.randint(1, 2))
            return {generator.choice(SCHEMA_MAP_KEYWORDS): {name: generate_subschema() for name in names}}
        case "condition":
            return {"if": generate_subschema(), generator.choice(["then", "else"]): generate_subschema()}
        case "tuple":
            return {"items": [generate_subschema()], "additionalItems": generate_subschema()}
        case "reference" if can_reference:
            return {"$ref": "#/definitions/shared"}
    return {generator.choice(SCHEMA_KEYWORDS): generate_subschema()}
