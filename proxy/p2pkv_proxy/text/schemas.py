"""Rewrites the parts of a JSON schema that pydantic writes and llguidance lacks.

A rewrite may allow fewer values than the original, and never more, so the output still satisfies the
client's schema. Whatever has no such rewrite is left as it is, for llguidance to refuse.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from p2pkv.protocol.grammar_limits import MAX_OPTIONAL_PROPERTIES

Schema = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
# pydantic 2.12 allows a Decimal as a number, or as a string whose pattern starts with this lookahead.
_DECIMAL_PATTERN = r"^(?!^[-+.]*$)"
DATE_PATTERN = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)


def _uuid(version: str, variant: str) -> str:
    digit = "[0-9a-f]"
    return f"^{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-{variant}{digit}{{3}}-{digit}{{12}}$"


def _base64(digit: str) -> str:
    return f"^({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?$"


# Formats that llguidance does not know, each with a schema that it can enforce.
FORMAT_REWRITES: dict[str, Schema] = {
    **{name: {} for name in ("binary", "password", "path", "file-path", "directory-path")},
    **{f"uuid{version}": {"pattern": _uuid(version, "[89ab]")} for version in "1345678"},
    "base64": {"pattern": _base64("[A-Za-z0-9+/]")},
    "base64url": {"pattern": _base64("[A-Za-z0-9_-]")},
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "multi-host-uri": {"format": "uri"},
}
# llguidance constrains the keys of an object only by a pattern, so these formats need one as keys.
_KEY_FORMATS: dict[str, Schema] = {
    "uuid": {"pattern": _uuid("[0-9a-f]", "[0-9a-f]")},
    "date": {"pattern": f"^({DATE_PATTERN})$"},
}


class _UnsupportedReference(Exception):
    """The schema has a reference that we do not follow, so we cannot tell what a rewrite would affect."""


def make_enforceable(schema: Any) -> Any:
    """The schema to give llguidance. Raises a ValueError for one that would fail in the middle of a text."""
    if not isinstance(schema, dict):
        return schema
    rewriter = _Rewriter(copy.deepcopy(schema))
    try:
        is_sound = rewriter.rewrite()
        rewriter.check_optional_properties()
    except _UnsupportedReference:
        return schema
    return rewriter.root if is_sound else schema


class _Rewriter:
    """Owns `root`, which it changes in place. It remembers which of the subschemas it has changed."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._changed: set[int] = set()
        self._definition_names = (f"p2pkv-values-{number}" for number in itertools.count())

    def rewrite(self) -> bool:
        """Returns whether the result allows only values that the original allows."""
        nodes = list(self._reachable([self.root]))
        # Unions go first, because whether their branches overlap must be judged as the client wrote them.
        for rule in self._rewrite_tagged_union, self._rewrite_keys, self._rewrite_format, self._drop_unneeded:
            for node in nodes:
                if rule(node):
                    self._changed.add(id(node))
        # `oneOf` rejects a value that matches two branches. Narrowing one of them would let it through.
        branches = [branch for node in nodes for branch in list_at(node, "oneOf")]
        return not any(id(node) in self._changed for node in self._reachable(branches))

    def check_optional_properties(self) -> None:
        """Refuse an object in which too many properties could come next.

        llguidance's parser tracks them all, and would exceed its limit only when the output gets there.
        """
        for node in self._reachable([self.root]):
            longest_run = max(_optional_runs(node))
            # At an opening brace, the first properties of all branches of a union are possible at once.
            at_brace = sum(_optional_runs(each)[0] for each in self._alternatives(node))
            count = max(longest_run, at_brace)
            if count > MAX_OPTIONAL_PROPERTIES:
                raise ValueError(
                    f"an object has {count} optional properties in a row, "
                    f"and the limit is {MAX_OPTIONAL_PROPERTIES}"
                )

    def _rewrite_tagged_union(self, node: Schema) -> bool:
        """Turn `oneOf` into `anyOf` where a tag tells the branches apart, by requiring that tag."""
        if not list_at(node, "oneOf") or "anyOf" in node:
            return False
        branches = [self._alternatives(branch) for branch in node["oneOf"]]
        objects = [each for branch in branches for each in branch]
        if not objects or any(each.get("type") != "object" for each in objects):
            return False
        declared = dict_at(node, "discriminator").get("propertyName")
        names = sorted(dict_at(objects[0], "properties"), key=lambda name: name != declared)
        tag = next((name for name in names if self._tells_apart(name, branches)), None)
        if tag is None:
            return False
        for each in objects:
            if tag not in list_at(each, "required"):
                each["required"] = [*each.get("required", []), tag]
                self._changed.add(id(each))
        node["anyOf"] = node.pop("oneOf")
        node.pop("discriminator", None)
        return True

    def _tells_apart(self, tag: str, branches: list[list[Schema]]) -> bool:
        """Whether each branch allows only constants for this property, and no two share one."""
        taken: set[object] = set()
        for branch in branches:
            values: set[object] = set()
            for each in branch:
                for choice in self._alternatives(dict_at(each, "properties").get(tag, True)):
                    constants = _constants(choice)
                    if not constants or any(isinstance(value, dict | list) for value in constants):
                        return False
                    values.update(constants)
            if values & taken:
                return False
            taken |= values
        return True

    def _rewrite_keys(self, node: Schema) -> bool:
        """Express `propertyNames` as a list of properties, or as a pattern for them."""
        if "propertyNames" not in node:
            return False
        keys = self._key_constraints(node["propertyNames"])
        if keys is None:
            return False
        if keys:
            if "properties" in node or "patternProperties" in node:
                return False
            values = node.get("additionalProperties", True)
            if keys.keys() in ({"enum"}, {"const"}):
                reference = self._define(values)  # a copy for each key could make the schema huge
                names = [name for name in _constants(keys) if isinstance(name, str)]
                node["properties"] = dict.fromkeys(names, reference)
            elif keys.keys() == {"pattern"}:
                node["patternProperties"] = {keys["pattern"]: values}
            elif keys.keys() <= {"minLength", "maxLength"}:
                lengths = f"{keys.get('minLength', 0):d},{keys.get('maxLength', '')}"
                node["patternProperties"] = {rf"^[\s\S]{{{lengths}}}$": values}
            else:
                return False
            node["additionalProperties"] = False
        del node["propertyNames"]
        return True

    def _key_constraints(self, names: Any) -> Schema | None:
        """What `propertyNames` requires of a key besides being a string. None if no one schema can say it."""
        if names is True:
            return {}
        if not isinstance(names, dict):
            return None
        keys = {keyword: value for keyword, value in names.items() if keyword not in _ANNOTATIONS}
        if keys.keys() == {"$ref"}:
            return self._key_constraints(self._resolve(keys["$ref"]))
        if keys.pop("type", "string") != "string":
            return None
        replacement = (FORMAT_REWRITES | _KEY_FORMATS).get(str(keys.get("format")))
        if replacement is None:
            return keys
        del keys["format"]
        if keys.keys() & replacement.keys():
            return None
        return keys | replacement

    def _rewrite_format(self, node: Schema) -> bool:
        replacement = FORMAT_REWRITES.get(str(node.get("format")))
        if replacement is None:
            return False
        del node["format"]
        if replacement:
            node["allOf"] = [*node.get("allOf", []), replacement]
        return True

    def _drop_unneeded(self, node: Schema) -> bool:
        """Drop `uniqueItems: false`, and the option of writing a Decimal as a string."""
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]  # this allows the same values, so it does not count as a change
        branches = list_at(node, "anyOf")
        kept = [each for each in branches if not is_decimal_string(each)]
        if not kept or len(kept) == len(branches):
            return False
        node["anyOf"] = kept
        return True

    def _alternatives(self, schema: Any) -> list[Schema]:
        """Follow references and unions. Each value of the schema satisfies one of those returned."""
        found: list[Schema] = []
        seen: set[int] = set()
        pending = [schema]
        while pending:
            node = pending.pop()
            if id(node) in seen:
                continue
            seen.add(id(node))
            if not isinstance(node, dict):
                found.append({})
            elif "$ref" in node:
                pending.append(self._resolve(node["$ref"]))
            elif len(list_at(node, "allOf")) == 1:  # how older pydantic puts a default beside a reference
                pending += node["allOf"]
            elif branches := list_at(node, "oneOf") or list_at(node, "anyOf"):
                pending += branches
            else:
                found.append(node)
        return found

    def _reachable(self, schemas: list[Any]) -> Iterator[Schema]:
        """These schemas and all that they use, each once."""
        seen: set[int] = set()
        pending = list(schemas)
        while pending:
            node = pending.pop()
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            if node is not self.root and ("$id" in node or "id" in node):
                raise _UnsupportedReference  # the references below it have another base
            yield node
            if "$ref" in node:
                pending.append(self._resolve(node["$ref"]))
            for keyword in "items", "additionalItems", "additionalProperties":
                pending.append(node.get(keyword))
            for keyword in "allOf", "anyOf", "oneOf", "prefixItems", "items":
                pending += list_at(node, keyword)
            for keyword in "properties", "patternProperties":
                pending += dict_at(node, keyword).values()

    def _resolve(self, reference: Any) -> Any:
        match str(reference).split("/"):
            case ["#"]:
                return self.root
            case ["#", "$defs" | "definitions" as section, name] if not {"%", "~"} & set(name):
                if name in dict_at(self.root, section):
                    return self.root[section][name]
        raise _UnsupportedReference

    def _define(self, schema: Any) -> Schema:
        """Add a definition to the root, and return a reference to it."""
        definitions = self.root.setdefault("$defs", {})
        name = next(name for name in self._definition_names if name not in definitions)
        definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}


def list_at(node: Schema, keyword: str) -> list[Any]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def dict_at(node: Schema, keyword: str) -> Schema:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}


def _constants(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else list_at(node, "enum")


def is_decimal_string(schema: Any) -> bool:
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith(_DECIMAL_PATTERN)


def _optional_runs(node: Schema) -> list[int]:
    """How many optional properties stand before the first required one, and after each."""
    required = {name for name in list_at(node, "required") if isinstance(name, str)}
    runs = [0]
    for name in dict_at(node, "properties"):
        if name in required:
            runs.append(0)
        else:
            runs[-1] += 1
    return runs
