"""Resolves a schema's references into a graph, and rejects a schema whose validation would not terminate."""

import graphlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from referencing import Anchor, Registry, Resource, Specification
from referencing.exceptions import Unresolvable

from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.schema import dialects
from airflow_provider_sai.schema.dialects import Dialect, JsonPath, Keywords, format_schema_path

REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
# A schema of 32 KB can reach these limits only through references that multiply.
_MAX_NODE_COUNT = 20_000
_MAX_EVALUATIONS_PER_VALUE = 12_000
_ROOT_URI = "/"
# The $recursiveAnchor of draft 2019-09 is equivalent to a $dynamicAnchor with an empty name.
_RECURSIVE_ANCHOR = ""

#: The outermost subschema that declares each dynamic anchor name.
type DynamicScope = dict[str, Keywords]


class Node(dict[str, Any]):
    """A subschema in the form that ``jsonschema`` validates. Subschemas and reference targets are nodes."""

    # The graph can have cycles, so nodes are compared and printed by identity.
    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__  # type: ignore[assignment]
    __repr__ = object.__repr__

    def __init__(self, source: Any, keywords: Keywords, json_path: JsonPath = ()) -> None:
        super().__init__(keywords)
        self.source = source
        self.unresolved_keywords = keywords
        self.json_path = json_path
        self.children: list[Node] = []

    def iter_in_place_subschemas(self) -> Iterator[Node]:
        """Yield the nodes that apply to the same instance as this node, not to a property or an item."""
        for keyword, value in self.items():
            if keyword in (*REFERENCE_KEYWORDS, "not", "if", "then", "else"):
                yield value
            elif keyword in ("allOf", "anyOf", "oneOf"):
                yield from value
            elif keyword in ("dependencies", "dependentSchemas"):
                yield from (dependency for dependency in value.values() if isinstance(dependency, Node))


class Graph(NamedTuple):
    root: Node
    nodes: list[Node]


def build_graph(schema: Keywords, dialect: Dialect) -> Graph:
    graph = _GraphBuilder(_SchemaIndex(schema, dialect)).link_nodes(schema)
    _validate_termination(graph)
    return graph


class _IndexEntry(NamedTuple):
    keywords: Keywords
    json_path: JsonPath
    base_uri: str


class _SchemaIndex:
    """
    Validates each subschema's syntax and registers its identifiers with ``referencing``.

    The library's own traversal follows one draft, so it misses identifiers in a schema that mixes drafts.
    The registry has no ``retrieve`` function, so no reference is ever fetched.
    """

    def __init__(self, root: Keywords, dialect: Dialect) -> None:
        self._dialect = dialect
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._json_paths = dict(_iter_object_paths(root))
        self._entries: dict[JsonPath, _IndexEntry] = {}
        self._anchors: dict[int, dict[str, Anchor[Any]]] = defaultdict(dict)
        self._specification: Specification[Any] = Specification(  # type: ignore[call-arg]
            name="ajv",
            id_of=lambda contents: None,
            subresources_of=lambda contents: (),
            anchors_in=lambda specification, contents: self._anchors[id(contents)].values(),
            maybe_in_subresource=lambda segments, resolver, subresource: resolver,
        )
        self._registry = Registry[Any]().with_resource(_ROOT_URI, self._specification.create_resource(root))
        self.dynamic_anchors: dict[str, DynamicScope] = defaultdict(dict)
        self._add_subschemas(root, _ROOT_URI)
        if "json-schema.org" not in root.get("$schema", "json-schema.org"):
            raise SaiInvalidRequestError(
                f"output_schema has $schema={root['$schema']!r}, which identifies no draft of JSON Schema. "
                "Remove the keyword."
            )

    def get_entry(self, schema: Keywords) -> _IndexEntry:
        return self._entries[self._json_paths[id(schema)]]

    def resolve_reference(self, entry: _IndexEntry, keyword: str, scope: DynamicScope) -> Any:
        reference = entry.keywords[keyword]
        try:
            target = self._registry.resolver(entry.base_uri).lookup(reference).contents
        except Unresolvable, TypeError, ValueError:
            target = None
        if not dialects.is_schema(target):
            raise SaiInvalidRequestError(
                f"output_schema has {keyword}={reference!r} at {format_schema_path(entry.json_path)}, "
                "whose target is not inside it. External references are never retrieved."
            )
        if isinstance(target, dict):
            # A target under an unknown keyword, such as OpenAPI's "components", is not indexed yet.
            self._add_subschemas(target, self._find_base_uri(target))
        uri, fragment = _resolve_uri(entry.base_uri, reference)
        is_dynamic = keyword != "$ref" and fragment in self.dynamic_anchors[uri]
        return scope.get(fragment, target) if is_dynamic else target

    def _find_base_uri(self, schema: Keywords) -> str:
        json_path = self._json_paths[id(schema)]
        while json_path not in self._entries:
            json_path = json_path[:-1]
        return self._entries[json_path].base_uri

    def _add_subschemas(self, root: Keywords, base_uri: str) -> None:
        pending = [(root, base_uri)]
        while pending:
            schema, base_uri = pending.pop()
            if (json_path := self._json_paths[id(schema)]) in self._entries:
                continue
            dialects.validate_syntax(schema, json_path)
            keywords = self._dialect(schema)
            base_uri = self._register_identifiers(schema, keywords, base_uri)
            self._entries[json_path] = _IndexEntry(keywords, json_path, base_uri)
            subschemas: list[Any] = []
            dialects.map_subschemas(schema, subschemas.append)
            pending += [(subschema, base_uri) for subschema in subschemas if isinstance(subschema, dict)]

    def _register_identifiers(self, schema: Keywords, keywords: Keywords, base_uri: str) -> str:
        """Register the id and the anchors of ``schema``, and return its base URI."""
        base_uri, legacy_anchor = _resolve_uri(base_uri, str(keywords.get(self._id_keyword, "")))
        if base_uri not in self._registry:
            self._registry = self._registry.with_resource(
                base_uri, self._specification.create_resource(schema)
            )
        resource_root = self._registry[base_uri].contents
        for name in filter(None, (legacy_anchor, keywords.get("$anchor"), keywords.get("$dynamicAnchor"))):
            anchor: Anchor[Any] = Anchor(name, Resource.opaque(schema))  # type: ignore[call-arg]
            self._anchors[id(resource_root)].setdefault(name, anchor)
        if "$dynamicAnchor" in keywords:
            self.dynamic_anchors[base_uri][keywords["$dynamicAnchor"]] = schema
        if keywords.get("$recursiveAnchor") is True:
            self.dynamic_anchors[base_uri][_RECURSIVE_ANCHOR] = resource_root
        return base_uri


def _resolve_uri(base_uri: str, reference: str) -> tuple[str, str]:
    uri, _, fragment = reference.partition("#")
    return urljoin(base_uri, uri), unquote(fragment)


def _iter_object_paths(root: Keywords) -> Iterator[tuple[int, JsonPath]]:
    """Yield the address and the path of each JSON object in ``root``."""
    pending: list[tuple[Any, JsonPath]] = [(root, ())]
    while pending:
        value, json_path = pending.pop()
        if isinstance(value, dict):
            yield id(value), json_path
            pending += [(item, (*json_path, key)) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(item, (*json_path, index)) for index, item in enumerate(value)]


class _GraphBuilder:
    def __init__(self, index: _SchemaIndex) -> None:
        self._index = index
        self._nodes: dict[Any, Node] = {}
        self._unlinked: list[tuple[Node, DynamicScope]] = []

    def link_nodes(self, schema: Keywords) -> Graph:
        root = self._get_node(schema, {})
        while self._unlinked:
            self._link_node(*self._unlinked.pop())
            if len(self._nodes) > _MAX_NODE_COUNT:
                raise SaiInvalidRequestError(
                    f"output_schema has dynamic references that expand beyond {_MAX_NODE_COUNT:,} subschemas."
                )
        return Graph(root, list(self._nodes.values()))

    def _link_node(self, node: Node, scope: DynamicScope) -> None:
        def add_child(schema: Any) -> Node:
            node.children.append(self._get_node(schema, scope))
            return node.children[-1]

        entry = self._index.get_entry(node.source)
        node |= dialects.map_subschemas(entry.keywords, add_child)
        for keyword in REFERENCE_KEYWORDS:
            if keyword in node:
                node[keyword] = add_child(self._index.resolve_reference(entry, keyword, scope))
        # For a subschema with $schema, jsonschema would switch to a validator without our extensions.
        node.pop("$schema", None)
        node.pop("$id", None)

    def _get_node(self, schema: Any, scope: DynamicScope) -> Node:
        if isinstance(schema, bool):
            # jsonschema omits the instance path from the error of a literal false.
            return Node(schema, {} if schema else {"enum": []})
        entry = self._index.get_entry(schema)
        # The target of a $dynamicRef depends on the dynamic scope, so each scope gets its own nodes.
        scope = self._index.dynamic_anchors[entry.base_uri] | scope
        key = (id(schema), frozenset((name, id(target)) for name, target in scope.items()))
        if key not in self._nodes:
            self._nodes[key] = Node(schema, entry.keywords, entry.json_path)
            self._unlinked.append((self._nodes[key], scope))
        return self._nodes[key]


def _validate_termination(graph: Graph) -> None:
    edges = {node: list(node.iter_in_place_subschemas()) for node in graph.nodes}
    evaluation_counts: dict[Node, int] = {}
    try:
        for node in graphlib.TopologicalSorter(edges).static_order():
            evaluation_counts[node] = 1 + sum(evaluation_counts[child] for child in edges.get(node, ()))
            if evaluation_counts[node] > _MAX_EVALUATIONS_PER_VALUE:
                raise SaiInvalidRequestError(
                    f"output_schema evaluates one value more than {_MAX_EVALUATIONS_PER_VALUE:,} times at "
                    f"{format_schema_path(node.json_path)}, because its references multiply. "
                    "Reference each subschema once."
                )
    except graphlib.CycleError as error:
        raise SaiInvalidRequestError(
            f"output_schema has a loop of references at {format_schema_path(error.args[1][0].json_path)}, so "
            "validation would not terminate. A recursive reference must be under a property or an item."
        ) from None
