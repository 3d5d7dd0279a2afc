"""Reads a structured output constraint from OpenAI's `response_format` or vLLM's `structured_outputs`."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json

from p2pkv_proxy.core.errors import ApiError

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_FIELDS = 256  # of one object
ANY_OBJECT = {"type": "object"}

ConstraintKind = Literal["json", "regex", "choice", "grammar"]


def limit_entries(limit: int, value: object) -> object:
    """Refuse a large object before its entries are validated. pydantic checks `max_length` afterwards."""
    if isinstance(value, dict) and len(value) > limit:
        raise ValueError(f"it may have at most {limit} entries, and has {len(value)}")
    return value


class StrictModel(BaseModel):
    """The base of every object in a body. It converts no types, and refuses unknown fields."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, fields: object) -> object:
        """Without this limit, pydantic would build an error for each of any number of unknown fields."""
        return limit_entries(MAX_FIELDS, fields)


class JsonSchema(StrictModel):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(StrictModel):
    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None


class Constraint(NamedTuple):
    field: str  # where the body has it, such as `structured_outputs.regex`
    kind: ConstraintKind
    text: str

    @property
    def top_level_field(self) -> str:
        name, _, _ = self.field.partition(".")
        return name


def read_constraint(response_format: ResponseFormat, outputs: StructuredOutputs) -> Constraint | None:
    """Raises a 400 if the body has more than one."""
    candidates: list[tuple[str, ConstraintKind, object]] = [
        ("response_format", "json", _schema_of(response_format)),
        ("structured_outputs.json", "json", outputs.json_),
        ("structured_outputs.json_object", "json", ANY_OBJECT if outputs.json_object else None),
        ("structured_outputs.regex", "regex", outputs.regex),
        ("structured_outputs.choice", "choice", outputs.choice),
        ("structured_outputs.grammar", "grammar", outputs.grammar),
    ]
    constraints = [_constraint(field, kind, value) for field, kind, value in candidates if value is not None]
    if len(constraints) > 1:
        first, second, *_ = constraints
        raise ApiError(400, f"{first.field} and {second.field} cannot be combined", "structured_outputs")
    return constraints[0] if constraints else None


def _schema_of(response_format: ResponseFormat) -> dict[str, Any] | None:
    json_schema = response_format.json_schema
    if (response_format.type == "json_schema") != (json_schema is not None):
        raise ApiError(400, "response_format: json_schema goes with the type json_schema", "response_format")
    if response_format.type == "text":
        return None
    if json_schema is None or json_schema.schema_ is None:
        return ANY_OBJECT
    return json_schema.schema_


def _constraint(field: str, kind: ConstraintKind, value: object) -> Constraint:
    text = value if isinstance(value, str) else to_json(value).decode()
    constraint = Constraint(field, kind, text)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        message = f"{field} has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
        raise ApiError(400, message, constraint.top_level_field)
    return constraint
