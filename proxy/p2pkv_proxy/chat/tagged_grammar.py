"""The grammar of arguments that each have their own tags, where a string has no quotes.

llguidance enforces a schema only on JSON. So the top level of the schema and its strings are written out
here, and every other value goes to llguidance. This may allow fewer calls than the schema. It allows more in
one case: a string with both a `pattern` and a `maxLength` can be closed before it matches.
"""

import json
import re
from typing import Any

from p2pkv_proxy.chat.arguments import (
    ANNOTATIONS,
    EXCLUSIVE,
    SECTIONS,
    ParameterSchema,
    Unenforceable,
    constants,
    properties_of,
    types_of,
)
from p2pkv_proxy.chat.formats import Tags
from p2pkv_proxy.chat.lark import ANY_TEXT, LarkWriter, either, regex
from p2pkv_proxy.generation.request import Json
from p2pkv_proxy.text.schemas import DATE_PATTERN, FORMAT_REWRITES, is_decimal_string, list_at

_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": DATE_PATTERN,
    "time": _TIME,
    "date-time": f"({DATE_PATTERN})T{_TIME}",
    "duration": "P([0-9]+D|([0-9]+D)?T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*\.[A-Za-z]{2,}",
    "hostname": "[A-Za-z0-9]+([.-][A-Za-z0-9]+)*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+",
}
_CONDITIONS = {"not", "if", "dependencies", "dependentRequired", "dependentSchemas"}
_RULES_FOR_KEYS = {"minProperties", "maxProperties", "patternProperties", "propertyNames"}
_FREE_KEYWORDS = {"type", "minLength", "maxLength", "pattern", "format"}  # these rule only strings
_FIRST_CHARACTERS = {"array": "[", "object": "{"}
_SCALARS = {"null": "null", "boolean": "true|false", "integer": "0|-?[1-9][0-9]{0,17}"}
_KEY = r'/[^<>"\n]{1,128}/'
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]"}  # as JSON Schema means them
_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')


class TaggedArguments:
    """Writes the rules for one tool's arguments, or raises `Unenforceable`."""

    def __init__(self, writer: LarkWriter, tags: Tags, parameters: Json) -> None:
        self._writer = writer
        self._tags = tags
        self._schema = ParameterSchema(parameters)
        self._values: dict[str, str | None] = {}  # the rule for each value's schema, by its JSON

    def expression(self) -> str:
        objects = self._schema.alternatives(self._schema.root)
        if len(objects) > 1 and any(EXCLUSIVE in each for each in objects):
            raise Unenforceable("it has oneOf at its top; use anyOf")
        options = [option for each in objects if (option := self._object(each))]
        if not options:
            raise Unenforceable("it allows no arguments at all")
        return either(options)

    def _object(self, schema: Json) -> str | None:
        """Arguments come in the order of the schema's properties. Returns None if none can satisfy it."""
        _refuse(schema, _CONDITIONS | _RULES_FOR_KEYS | {"const", "enum"})
        writer = self._writer
        required_keys = dict.fromkeys(map(str, list_at(schema, "required")))
        other_values = schema.get("additionalProperties", True)
        properties = dict(properties_of(schema))
        for key in required_keys:
            properties.setdefault(key, other_values)
        arguments = []
        for key, value_schema in properties.items():
            if value := self._value(value_schema):
                argument = writer.rule(f"{writer.literal(self._tags.key_begin + key)} {value}")
                arguments.append(argument if key in required_keys else f"{argument}?")
            elif key in required_keys:
                return None
        if not properties and (value := self._value(other_values)):
            arguments.append(f"({writer.literal(self._tags.key_begin)} {_KEY} {value})*")
        return " ".join(arguments) or '""'

    def _value(self, schema: Any) -> str | None:
        """What follows an argument's key, or None if the schema allows no value."""
        if isinstance(schema, dict):
            schema = {keyword: value for keyword, value in schema.items() if keyword not in ANNOTATIONS}
        text = json.dumps(schema)
        if text not in self._values:
            options = self._value_options(schema)
            self._values[text] = self._writer.rule(either(options)) if options else None
        return self._values[text]

    def _value_options(self, schema: Any) -> list[str]:
        writer = self._writer
        tags = self._tags
        branches = self._schema.alternatives(schema)
        branches = [each for each in branches if not is_decimal_string(each)] or branches
        strings = _unquoted_strings([each for each in branches if "string" in types_of(each)])
        json_types = {name for each in branches for name in types_of(each)} - {"string"}
        string = either(strings)
        if ANY_TEXT not in strings:
            string += _without_closing_tag(branches, tags)
        if strings and not tags.json_key_end:
            # The parser takes a string that reads as JSON for that value. It checks a scalar itself. An array
            # or an object that has rules must be written as JSON, so no string may begin like one.
            ruled_types = {
                name for each in branches if each.keys() - _FREE_KEYWORDS for name in types_of(each)
            }
            containers = sorted(ruled_types & _FIRST_CHARACTERS.keys())
            for name in containers:
                string += " & ~" + regex(rf"\s*\{_FIRST_CHARACTERS[name]}(?s:.*)")
            # As a lexeme of its own, a scalar would lose to a string that it could still be the start of.
            scalars = sorted((json_types - ruled_types) & _SCALARS.keys())
            string = either([string, *(regex(_SCALARS[name]) for name in scalars)])
            json_types = set(containers) if ANY_TEXT in strings else json_types.difference(scalars)

        options = []
        if strings:
            options.append(f"{writer.literal(tags.key_end)} {writer.text_until(tags.value_end, string)}")
        if json_types:
            json_schema = {"allOf": [schema, {"type": sorted(json_types)}]} if strings else schema
            value = writer.subgrammar("json", _with_definitions(json_schema, self._schema))
            key_end = writer.literal(tags.json_key_end or tags.key_end)
            options.append(f"{key_end} {value} {writer.literal(tags.value_end)}")
        return options


def _refuse(schema: Json, keywords: set[str]) -> None:
    if found := sorted(schema.keys() & keywords):
        raise Unenforceable(f"it has {found[0]}")


def _unquoted_strings(schemas: list[Json]) -> list[str]:
    """A terminal expression for each."""
    may_overlap = len(schemas) > 1 and not all(map(constants, schemas))
    if may_overlap and any(EXCLUSIVE in each for each in schemas):
        raise Unenforceable("it has a oneOf of strings; use anyOf")
    return [" & ".join(_string_conditions(each)) or ANY_TEXT for each in schemas]


def _without_closing_tag(schemas: list[Json], tags: Tags) -> str:
    """Without this condition, a string that did not satisfy its rules yet would run on through its tag."""
    if not any("maxLength" in each for each in schemas):
        return " & ~" + regex(f"(?s:.*){re.escape(tags.value_end.strip()[:-1])}(?s:.*)")
    # Beside a `maxLength`, that negation exceeds the limits of llguidance's lexer. This guards `minLength`.
    min_length = max((each["minLength"] for each in schemas if type(each.get("minLength")) is int), default=0)
    character = "([^<]|<[^/])"
    return " & " + regex(f"{character}{{0,{min_length}}}|{character}{{{min_length + 1}}}(?s:.*)")


def _string_conditions(schema: Json) -> list[str]:
    _refuse(schema, _CONDITIONS)
    conditions = []
    if (values := constants(schema)) is not None:
        strings = [value for value in values if isinstance(value, str)]
        conditions.append(either([json.dumps(value, ensure_ascii=False) for value in strings]))
    if "minLength" in schema or "maxLength" in schema:
        conditions.append(regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"))
    if isinstance(pattern := schema.get("pattern"), str):
        conditions.append(regex(_matching_whole(pattern)))
    if name := schema.get("format"):
        conditions += _format_conditions(str(name))
    return conditions


def _format_conditions(name: str) -> list[str]:
    if name in _FORMATS:
        return [regex(_FORMATS[name])]
    if name not in FORMAT_REWRITES:
        raise Unenforceable(f"it has the unknown format {name[:64]!r}")
    rewrite = FORMAT_REWRITES[name]
    if "anyOf" in rewrite:
        return [either(_unquoted_strings(rewrite["anyOf"]))]
    return _string_conditions(rewrite)


def _matching_whole(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it has anchors."""
    pattern = re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), pattern)
    outline = re.sub(r"\\[^Az]|\[\^", "__", pattern)  # here `^` and `$` can hardly be anything but anchors
    if re.search(r"(?s:.)\^|\$(?s:.)|\\", outline):
        return pattern  # llguidance takes anchors within it only if nothing is added around it
    before = "" if outline.startswith("^") else "(?s:.*)"
    inner = pattern.removeprefix("^")
    return f"{before}(?:{inner[:-1]})" if outline.endswith("$") else f"{before}(?:{inner})(?s:.*)"


def _with_definitions(schema: Json, whole: ParameterSchema) -> str:
    """A part of a schema as a schema of its own, with a copy of each part that it refers to."""
    names: dict[str, str] = {}  # of the copy, for each reference
    pending: list[str] = []

    def redirect(match: re.Match[str]) -> str:
        reference = json.loads(match[1])
        if reference not in names:
            names[reference] = f"part{len(names)}"
            pending.append(reference)
        return f'"$ref": "#/$defs/{names[reference]}"'

    def copy_of(part: Any) -> Any:
        if isinstance(part, dict):
            part = {keyword: value for keyword, value in part.items() if keyword not in (*SECTIONS, "$id")}
        return json.loads(_REFERENCE.sub(redirect, json.dumps(part)))

    own_schema = copy_of(schema)
    definitions = {}
    while pending:
        reference = pending.pop()
        definitions[names[reference]] = copy_of(whole.resolve(reference))
    return json.dumps(own_schema | {"$defs": definitions}, ensure_ascii=False)
