"""The types of a tool's arguments, for the formats that write a string without quotes."""

import json
from typing import Any

from p2pkv_proxy.generation.request import Json

MAX_ALTERNATIVES = 256  # the most subschemas that are visited for one argument

JSON_DECODER = json.JSONDecoder(strict=False)  # models write newlines in strings as they are
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja renders them
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def alternatives(schema: Any, root: Json) -> list[Json]:
    """Follow references and unions. Each value of the schema satisfies one of those returned."""
    found: list[Json] = []
    pending = [schema]
    for _ in range(MAX_ALTERNATIVES):
        if not pending:
            break
        node = pending.pop()
        if not isinstance(node, dict):
            found.append({})
        elif "$ref" in node:
            pending.append(_resolve(str(node["$ref"]), root))
        elif isinstance(all_of := node.get("allOf"), list) and len(all_of) == 1:
            pending += all_of
        elif "properties" not in node and isinstance(branches := node.get("anyOf", node.get("oneOf")), list):
            pending += reversed(branches)
        else:
            found.append(node)
    return found


def _resolve(reference: str, root: Json) -> Any:
    node: Any = root
    for name in reference.split("/")[1:]:
        node = node.get(name) if isinstance(node, dict) else None
    return node


def constants(schema: Json) -> list[Any] | None:
    """The only values that a schema allows, if it lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Json) -> set[str]:
    if (values := constants(schema)) is not None:
        return {_JSON_TYPES[type(value)] for value in values}
    declared = schema.get("type", list(_JSON_TYPES.values()))
    types = set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    return types | {"null"} if schema.get("nullable") else types


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def typed_value(text: str, key: str, parameters: Json) -> Any:
    """An argument's value. It stays a string unless it is JSON of another type that the schema allows."""
    objects = alternatives(parameters, parameters)
    schemas = [properties_of(each)[key] for each in objects if key in properties_of(each)]
    if not schemas:
        schemas = [each.get("additionalProperties") for each in objects]
    branches = [branch for schema in schemas for branch in alternatives(schema, parameters)]
    types = set[str]().union(*map(types_of, branches))
    if types == {"string"} or any(text in (constants(branch) or ()) for branch in branches):
        return text
    stripped = text.strip()
    try:
        value = JSON_DECODER.decode(_PYTHON_CONSTANTS.get(stripped, stripped))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    if "number" in types:
        types.add("integer")
    if "string" in types and (isinstance(value, str) or _JSON_TYPES[type(value)] not in types):
        return text
    return value
