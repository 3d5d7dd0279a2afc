"""The types of a tool's arguments, for the formats that write a string without quotes."""

import json
import math
import operator
from fractions import Fraction
from typing import Any, NamedTuple
from urllib.parse import unquote

from p2pkv_proxy.generation.request import Json
from p2pkv_proxy.text.schemas import dict_at, list_at

JSON_DECODER = json.JSONDecoder(strict=False)  # models write newlines in strings as they are
# An alternative has this keyword if it comes from a `oneOf`, and so must not overlap the others.
EXCLUSIVE = "p2pkv-exclusive"
ANNOTATIONS = {
    "title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly",
    "discriminator", "$comment", "$schema", "$id",
}  # fmt: skip
SECTIONS = {"$defs", "definitions"}

_COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}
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
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, factor: (
        0 < factor < math.inf and Fraction(str(value)) % Fraction(str(factor)) == 0
    ),
}


class Unenforceable(ValueError):
    """A schema cannot be applied to arguments in tags. The message says which part."""


class Argument(NamedTuple):
    """A value as it stands between its tags."""

    text: str
    is_string: bool | None  # what its tag says, in a format whose tags do


class ParameterSchema:
    """One tool's schema. It owns the alternatives found so far, and a budget of work that suits its size."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._budget = 1000 + 2 * len(json.dumps(root))
        # By the id of a subschema. The subschema is kept too, so that its id is not used again.
        self._found: dict[int, tuple[Json, list[Json]]] = {}

    def alternatives(self, schema: Any) -> list[Json]:
        """Schemas that together mean the same, each with no reference, union or intersection at its top."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        if id(schema) not in self._found:
            self._found[id(schema)] = schema, []  # a reference back to it adds nothing
            try:
                self._found[id(schema)] = schema, self._expand(schema)
            except RecursionError:
                raise Unenforceable("its references are nested too deeply") from None
        _, found = self._found[id(schema)]
        self._spend(len(found))
        return found

    def typed_values(self, arguments: dict[str, Argument]) -> Json:
        """If the schema is a union, the first of its objects that the arguments fit decides their types."""
        readings = []
        try:
            for schema in self.alternatives(self.root):
                values = {}
                fits = all(str(key) in arguments for key in list_at(schema, "required"))
                for key, argument in arguments.items():
                    branches = self.alternatives(_property_of(schema, key))
                    values[key] = _typed_value(argument, branches or [{}])
                    fits = fits and any(_allows(each, values[key]) for each in branches)
                if fits:
                    return values
                readings.append(values)
        except Unenforceable:
            pass
        return readings[0] if readings else {key: _typed_value(each, [{}]) for key, each in arguments.items()}

    def resolve(self, reference: str) -> Any:
        """Follow a JSON pointer within the schema."""
        document, *path = unquote(reference).split("/")
        node: Any = self.root if document == "#" else None
        for step in path:
            if isinstance(node, list):
                node = {str(index): each for index, each in enumerate(node)}
            name = step.replace("~1", "/").replace("~0", "~")
            node = node.get(name) if isinstance(node, dict) else None
        if node is None:
            raise Unenforceable(f"it lacks the reference {reference[:128]!r}")
        return node

    def _expand(self, schema: Json) -> list[Json]:
        own_keywords = schema.keys() - _COMBINATORS - SECTIONS - ANNOTATIONS
        found = [{keyword: schema[keyword] for keyword in own_keywords if not keyword.startswith("x-")}]
        conditions = [self.alternatives(each) for each in list_at(schema, "allOf")]
        if "$ref" in schema:
            conditions.append(self.alternatives(self.resolve(str(schema["$ref"]))))
        for keyword, mark in ("anyOf", {}), ("oneOf", {EXCLUSIVE: True}):
            if branches := list_at(schema, keyword):
                conditions.append([each | mark for branch in branches for each in self.alternatives(branch)])
        for condition in conditions:
            merged = [self._intersection(first, second) for first in found for second in condition]
            found = [each for each in merged if types_of(each)]
        return found

    def _intersection(self, first: Json, second: Json) -> Json:
        self._spend(1 + sum(len(each) + len(properties_of(each)) for each in (first, second)))
        merged = first | second
        for keyword in first.keys() & second.keys() - {"properties"}:
            if first[keyword] == second[keyword]:
                continue
            if keyword == "type":
                merged["type"] = sorted(types_of(first) & types_of(second))
            elif keyword == "required":
                merged["required"] = list_at(first, "required") + list_at(second, "required")
                self._spend(len(merged["required"]))
            elif keyword.startswith(("min", "max")) and all(
                _is_number(each[keyword]) for each in (first, second)
            ):
                stricter = max if keyword.startswith("min") else min
                merged[keyword] = stricter(first[keyword], second[keyword])
            elif keyword == "enum":
                allowed = set(map(json.dumps, list_at(second, "enum")))
                merged["enum"] = [each for each in list_at(first, "enum") if json.dumps(each) in allowed]
                self._spend(len(allowed) + len(list_at(first, "enum")))
            elif keyword in ("items", "additionalProperties"):
                merged[keyword] = {"allOf": [first[keyword], second[keyword]]}
            else:
                raise Unenforceable(f"it has two values of {keyword[:64]} for one argument")
        if "properties" in merged:
            names = properties_of(first) | properties_of(second)
            merged["properties"] = {name: _property_of_both(name, first, second) for name in names}
        return merged

    def _spend(self, work: int) -> None:
        self._budget -= work
        if self._budget < 0:
            raise Unenforceable("its unions multiply into too many alternatives")


def _typed_value(argument: Argument, branches: list[Json]) -> Any:
    """It stays a string unless it is JSON of another type that the schema allows."""
    text, is_string = argument
    strings = [each for each in branches if "string" in types_of(each)]
    is_listed = any(text in (constants(each) or ()) for each in strings)
    if strings and (is_listed if is_string is None else is_string):
        return text
    stripped = text.strip()
    try:
        value = JSON_DECODER.decode(_PYTHON_CONSTANTS.get(stripped, stripped))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    is_other_type = not isinstance(value, str) and any(_allows(each, value) for each in branches)
    return value if is_other_type or not strings else text


def _property_of(schema: Json, name: str) -> Any:
    return properties_of(schema).get(name, schema.get("additionalProperties", True))


def _property_of_both(name: str, first: Json, second: Json) -> Any:
    schemas = _property_of(first, name), _property_of(second, name)
    limiting = [schema for schema in schemas if schema is not True]
    return limiting[0] if len(limiting) == 1 else {"allOf": limiting}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _allows(schema: Json, value: Any) -> bool:
    """This does not look inside an array or an object."""
    if value is None and schema.get("nullable"):  # OpenAPI's word, which llguidance does not know
        return True
    if _JSON_TYPES[type(value)] not in types_of(schema):
        return False
    if (values := constants(schema)) is not None:
        return value in values
    bounds = [keyword for keyword in _BOUNDS if _is_number(value) and _is_number(schema.get(keyword))]
    return all(_BOUNDS[keyword](value, schema[keyword]) for keyword in bounds)


def constants(schema: Json) -> list[Any] | None:
    """The only values that a schema allows, if it lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Json) -> set[str]:
    declared = schema.get("type", list(_JSON_TYPES.values()))
    types = set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    if "number" in types:
        types.add("integer")
    if (values := constants(schema)) is not None:
        types &= {_JSON_TYPES[type(value)] for value in values}
    return types


def properties_of(schema: Json) -> Json:
    return dict_at(schema, "properties")
