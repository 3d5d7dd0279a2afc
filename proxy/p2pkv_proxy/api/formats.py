"""The two ways to ask for structured output, and the one constraint that they come to."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json

from p2pkv_proxy.core.errors import ApiError

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_FIELDS = 256  # of one object
ANY_OBJECT = {"type": "object"}

Kind = Literal["json", "regex", "choice", "grammar"]


def at_most(limit: int, value: object) -> object:
    """Refuse a long object before its entries are validated. pydantic's `max_length` comes after them."""
    if isinstance(value, dict) and len(value) > limit:
        raise ValueError(f"it may have at most {limit} entries, and has {len(value)}")
    return value


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, fields: object) -> object:
        """pydantic would build an error for each unknown field."""
        return at_most(MAX_FIELDS, fields)


class JsonSchema(Object):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Object):
    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None


class Constraint(NamedTuple):
    field: str
    kind: Kind
    text: str


def constraint(response: ResponseFormat, outputs: StructuredOutputs) -> Constraint | None:
    if (response.type == "json_schema") != (response.json_schema is not None):
        raise ApiError(400, "response_format: json_schema goes with the type json_schema", "response_format")
    schema = response.json_schema.schema_ if response.json_schema else None
    schema = ANY_OBJECT if schema is None and response.type != "text" else schema
    asked = [
        _constraint("response_format", "json", schema),
        _constraint("structured_outputs.json", "json", outputs.json_),
        _constraint("structured_outputs.json_object", "json", ANY_OBJECT if outputs.json_object else None),
        _constraint("structured_outputs.regex", "regex", outputs.regex),
        _constraint("structured_outputs.choice", "choice", outputs.choice),
        _constraint("structured_outputs.grammar", "grammar", outputs.grammar),
    ]
    match [each for each in asked if each]:
        case [first, second, *_]:
            raise ApiError(400, f"{first.field} and {second.field} cannot be combined", "structured_outputs")
        case [only]:
            return only
    return None


def _constraint(field: str, kind: Kind, value: object) -> Constraint | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else to_json(value).decode()
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        message = f"{field} has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
        raise ApiError(400, message, field.partition(".")[0])
    return Constraint(field, kind, text)
