"""Schemas on which JSON Schema drafts or validators differ. Ajv supplies the expected verdicts."""

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SCALARS = [None, True, False, 0, 1, 1.0, -1, 1.5, 2, 3, 19.99, 0.3, "", "a", "ab", "1", "é", "😀", "a\n", "٣"]
ARRAYS = [[], [1], ["a"], [1, 1.0], [1, True], [0, False], [1, "a"], ["a", 1], [1, "a", None], [1, 2, 3]]
ARRAYS += [[[1], [True]], [[1], [1.0]], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [None, None]]
OBJECTS = [{}, {"a": 1}, {"a": "a"}, {"a": None}, {"b": 1}, {"a": 1, "b": "a"}, {"a": 1, "b": 2, "c": 3}]
OBJECTS += [{"é": 1}, {"a": {"a": 1}}, {"a": {"b": 1}}, {"a": [1]}, {"$schema": "a"}, {"constructor": 1}]
#: Every schema is tested with each of these.
INSTANCES = [*SCALARS, *ARRAYS, *OBJECTS]

TYPES = [
    *({"type": name} for name in ("integer", "number", "boolean", "null", "string", "array", "object")),
    {"type": ["integer", "null"]},
    {"type": "text"},
    {"type": []},
    {"type": ["string", "string"]},
    {"type": "string", "nullable": True},
    {"type": "string", "nullable": False},
    {"type": "string", "nullable": "yes"},
    {"type": "string", "nullable": True, "enum": ["a"]},
    {"type": "null", "nullable": False},
    {"type": ["string", "null"], "nullable": True},
    {"nullable": True},
    {"nullable": False},
    {"properties": {"a": {"nullable": True, "anyOf": [STRING]}}},
    {"properties": {"nullable": INTEGER, "id": INTEGER}},
]
CONSTANTS = [
    *({"const": value} for value in (1, True, 0, None, [1], [1, True], {"a": 1}, {"$schema": "a"})),
    {"enum": [1, "a", None]},
    {"enum": [False, [1, 1], {"$schema": "a"}]},
    {"enum": []},
    {"enum": [1, 1]},
    {"enum": "a"},
    {"const": {"pattern": "(?=a)", "$ref": "#/missing"}},
]
NUMBERS = [
    *({"multipleOf": divisor} for divisor in (0.01, 0.1, 0.5, 1.5, 2, 0, -1)),
    {"minimum": 1, "maximum": 2},
    {"exclusiveMinimum": 1, "exclusiveMaximum": 3},
    {"minimum": 1, "exclusiveMinimum": True},
    {"maximum": 2, "exclusiveMaximum": False},
    {"exclusiveMinimum": True},
    {"if": {"exclusiveMinimum": 1}, "then": INTEGER},
    {"minimum": "1"},
]
STRINGS = [
    *({"maxLength": length} for length in (0, 1, 1.0, 1.5, -1)),
    {"minLength": 2},
    *({"pattern": pattern} for pattern in ("a", "^a$", r"^\d$", r"^\w$", "^.$", r"^\p{L}+\z", "(?i)^A")),
    *({"pattern": pattern} for pattern in ("^[[:alpha:]]$", "(?P<name>a)", r"\Qa\E", r"\x{e9}", "")),
    *({"pattern": pattern} for pattern in ("(?=a)", "(?<!a)b", r"(a)\1", "a{1001}", "[", r"\u00e9", 1)),
    *({"format": name} for name in ("date", "email", "uuid", "regex", "unknown", 1)),
    {"contentEncoding": "base64", "contentMediaType": "application/json"},
]
ARRAY_KEYWORDS = [
    *({"items": items} for items in (INTEGER, True, False, [], [INTEGER], [INTEGER, STRING])),
    {"items": [INTEGER], "additionalItems": False},
    {"items": [INTEGER], "additionalItems": STRING},
    {"items": INTEGER, "additionalItems": False},
    {"items": True, "additionalItems": False},
    {"additionalItems": False},
    {"prefixItems": []},
    {"prefixItems": [INTEGER, STRING]},
    {"prefixItems": [INTEGER], "items": False},
    {"prefixItems": [INTEGER], "items": STRING},
    {"prefixItems": [STRING], "items": [INTEGER]},
    {"prefixItems": [{"pattern": "(?=a)"}]},
    {"minItems": 1, "maxItems": 2},
    {"uniqueItems": True},
    {"uniqueItems": True, "items": INTEGER},
    *({"contains": subschema} for subschema in (STRING, True, False)),
    {"contains": INTEGER, "minContains": 0},
    {"contains": INTEGER, "minContains": 2, "maxContains": 2},
    {"minContains": 2},
    {"unevaluatedItems": False},
    {"prefixItems": [INTEGER], "unevaluatedItems": STRING},
    {"items": [INTEGER], "unevaluatedItems": False},
    {"items": [INTEGER], "additionalItems": STRING, "unevaluatedItems": False},
    {"allOf": [{"prefixItems": [INTEGER]}], "unevaluatedItems": False},
    {"contains": STRING, "unevaluatedItems": False},
]
OBJECT_KEYWORDS = [
    *({"required": names} for names in (["a"], [], ["a", "a"], ["constructor"], True)),
    {"properties": {"a": INTEGER, "b": False}},
    {"properties": {"a": {"required": True}}},
    {"properties": {"a": 1}},
    {"properties": {"$schema": INTEGER, "$ref": INTEGER, "pattern": INTEGER}},
    {"properties": {"a": {}}, "additionalProperties": False},
    {"patternProperties": {r"^\p{L}$": INTEGER}, "additionalProperties": STRING},
    {"properties": {"a": {"minimum": 2}}, "patternProperties": {"a|b": INTEGER}},
    {"patternProperties": {"(?=a)": INTEGER}},
    {"allOf": [{"properties": {"a": {}}}], "additionalProperties": False},
    {"propertyNames": {"pattern": "^[ab]$"}},
    {"propertyNames": False},
    {"minProperties": 1, "maxProperties": 2},
    {"dependencies": {"a": ["b"]}},
    {"dependencies": {"a": {"required": ["c"]}, "b": ["a"]}},
    {"dependencies": {"b": ["a"], "a": {"pattern": "(?=a)"}}},
    {"dependentRequired": {"a": ["b"]}},
    {"dependentSchemas": {"a": {"maxProperties": 1}}},
    {"unevaluatedProperties": False},
    {"properties": {"a": {}}, "unevaluatedProperties": STRING},
    {"patternProperties": {r"^\p{L}$": INTEGER}, "unevaluatedProperties": False},
    {"additionalProperties": INTEGER, "unevaluatedProperties": False},
    {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
    {"allOf": [{"unevaluatedProperties": INTEGER}], "unevaluatedProperties": False},
    {
        "anyOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": STRING}}],
        "unevaluatedProperties": False,
    },
    {"oneOf": [{"properties": {"a": INTEGER}, "required": ["a"]}, STRING], "unevaluatedProperties": False},
    {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"a": {}}}}, "unevaluatedProperties": False},
    {"if": {"required": ["b"]}, "then": {"properties": {"b": INTEGER}}, "unevaluatedProperties": False},
    {"dependentSchemas": {"a": {"properties": {"a": INTEGER}}}, "unevaluatedProperties": False},
]
COMBINATORS = [
    *({keyword: [INTEGER, {"minimum": 2}]} for keyword in ("allOf", "anyOf", "oneOf")),
    *({keyword: []} for keyword in ("allOf", "anyOf", "oneOf")),
    *({"not": subschema} for subschema in (INTEGER, {}, False)),
    {"if": INTEGER, "then": {"minimum": 2}, "else": STRING},
    {"if": INTEGER},
    {"then": False, "else": False},
    {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "discriminator": {"propertyName": "a"}},
]
REFERENCES = [
    {"$ref": "#/definitions/a", "definitions": {"a": INTEGER}},
    {"$ref": "#/$defs/a", "$defs": {"a": INTEGER}, "minimum": 2},
    {"$ref": "#/components/a", "components": {"a": {"pattern": r"^\p{L}$"}}},
    {"$ref": "#/components/a", "components": {"a": {"pattern": "(?=a)"}}},
    {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": INTEGER}},
    {"$ref": "#/$defs/a", "$defs": {"a": False}},
    {"$ref": "#/$defs/missing"},
    {"$ref": "https://example.com/schema.json"},
    {"$ref": 1},
    {"$defs": {"unused": {"$ref": "#/missing"}}},
    {"definitions": {"unused": {"pattern": "(?=a)"}}},
    {"type": ["object", "integer"], "properties": {"a": {"$ref": "#"}}, "additionalProperties": False},
    {"items": [INTEGER, {"$ref": "#/items/0"}]},
    {"$ref": "#name", "definitions": {"a": {"$anchor": "name", **INTEGER}}},
    {"$ref": "#name", "definitions": {"a": {"$id": "#name", **INTEGER}}},
    {
        "$id": "https://example.com/root",
        "items": {"$ref": "item"},
        "definitions": {"a": {"$id": "item", **INTEGER}},
    },
    {"$dynamicAnchor": "node", "type": ["object", "integer"], "properties": {"a": {"$dynamicRef": "#node"}}},
    {"$recursiveAnchor": True, "type": ["object", "integer"], "properties": {"a": {"$recursiveRef": "#"}}},
    *(
        {
            "$id": "https://example.com/root",
            **anchor,
            "$ref": "tree",
            "required": ["a"],
            "$defs": {"tree": {"$id": "tree", **anchor, "properties": {"a": reference}}},
        }
        for anchor, reference in (
            ({"$dynamicAnchor": "node"}, {"$dynamicRef": "#node"}),
            ({"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
        )
    ),
]
ANNOTATIONS = [
    {},
    {"unknown": {"type": "text"}, "x-pattern": "(?=a)"},
    {"title": 1},
    {"default": "a", "examples": ["a"], "type": "integer"},
    {"examples": "a"},
    {"id": "https://example.com/a"},
    {"properties": {"a": {"id": "a", **INTEGER}}},
    {"properties": {"a": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": r"^\p{L}$"}}},
]
SCHEMAS_BY_GROUP = {
    "types": TYPES,
    "constants": CONSTANTS,
    "numbers": NUMBERS,
    "strings": STRINGS,
    "arrays": ARRAY_KEYWORDS,
    "objects": OBJECT_KEYWORDS,
    "combinators": COMBINATORS,
    "references": REFERENCES,
    "annotations": ANNOTATIONS,
}
