"""Conversion of tool arguments that are not written as JSON."""

import ast
import json
from typing import Any

from envs.support.json_io import parse_json

PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError, MemoryError)
_JSON_CONSTANTS: dict[str, Any] = {"true": True, "false": False, "null": None}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class _JsonConstantTransformer(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_JSON_CONSTANTS[node.id])


def evaluate_literal(node: ast.expr) -> Any:
    """Return the value of the Python literal `node`, which may contain JSON's `true`, `false` and `null`."""
    return ast.literal_eval(_JsonConstantTransformer().visit(node))


def convert_argument(text: str, key: str, root: dict[str, Any]) -> Any:
    """Return the unquoted `text` as a value of a type that the JSON schema `root` allows for its property `key`."""
    parameters = [root.get("properties", {}).get(key)]
    if parameters[0] is None:
        parameters = [schema.get("properties", {}).get(key) for schema in _expand_schemas([root], root)]
    types: set[str] = set()
    for schema in _expand_schemas(parameters, root):
        if constants := [schema["const"]] if "const" in schema else schema.get("enum"):
            if text in constants:
                return text
            types.update(map(_get_type_name, constants))
        declared = schema.get("type", ())
        types.update([declared] if isinstance(declared, str) else declared, ["null"] if schema.get("nullable") else ())
    if types == {"string"}:
        return text
    if "number" in types:
        types.add("integer")
    try:
        value = _parse_literal(text.strip())
    except PARSE_ERRORS:
        return text
    return value if "string" not in types or _get_type_name(value) in types - {"string"} else text


def _parse_literal(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        if not text.startswith(("[", "{", "True", "False", "None")):
            raise
    return parse_json(json.dumps(evaluate_literal(ast.parse(text, mode="eval").body)))


def _get_type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _expand_schemas(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """Return `schemas` and all that they combine or refer to. A `$ref` is a JSON pointer into `root`."""
    expanded: dict[int, dict[str, Any]] = {}
    while schemas:
        schema = schemas.pop()
        if isinstance(schema, dict) and id(schema) not in expanded:
            expanded[id(schema)] = schema
            schemas += *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())
            if "$ref" in schema:
                target = root
                for name in schema["$ref"].split("/")[1:]:
                    target = target.get(name) if isinstance(target, dict) else None
                schemas.append(target)
    return list(expanded.values())
