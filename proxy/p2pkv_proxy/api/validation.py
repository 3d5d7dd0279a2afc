"""Parses request bodies, and validates them against their models."""

from typing import Annotated, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from p2pkv_proxy.api.json_limits import check_value_counts
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import Json

MAX_FIELDS = 256  # of one object
MAX_MESSAGES = 1 << 15


def limit_entries(limit: int, value: object) -> object:
    """Refuse a large object before its entries are validated. pydantic checks `max_length` afterwards."""
    if isinstance(value, dict) and len(value) > limit:
        raise ValueError(f"it may have at most {limit} entries, and has {len(value)}")
    return value


class StrictModel(BaseModel):
    """The base of every object in a body. It converts no types, and refuses unknown fields.

    Every list has `max_length` or `fail_fast`. Otherwise pydantic builds an error for each bad item.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, fields: object) -> object:
        """Without this limit, pydantic would build an error for each of any number of unknown fields."""
        return limit_entries(MAX_FIELDS, fields)


class OpenModel(StrictModel):
    """An object of an API whose clients keep adding fields. Those that we do not know are dropped."""

    model_config = ConfigDict(extra="ignore")


class Body(StrictModel):
    """A whole request body."""

    # The API's fields that we lack, each with the values that are accepted because they ask for nothing.
    # Any other value is refused by name, so that no client believes that it took effect.
    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = {}
    ignores_unknown_fields: ClassVar[bool] = False

    model: str | None = None


def text_or_parts(part_type: str) -> BeforeValidator:
    """A string is one text part. With a union of the two, an error's path would name the union's member."""

    def as_parts(content: object) -> object:
        if isinstance(content, str):
            return [{"type": part_type, "text": content}]
        if not isinstance(content, list):
            raise PydanticCustomError("content_type", "it must be a string or a list of text parts")
        return content

    return BeforeValidator(as_parts)


def unsupported_part(part_type: object) -> PydanticCustomError:
    message = "only text parts are supported, and this one is {part_type}"
    return PydanticCustomError("unsupported_part", message, {"part_type": repr(str(part_type)[:64])})


RequestId = Annotated[str, Field(max_length=256)]
B = TypeVar("B", bound=Body)


def read_fields(raw_body: bytes, context_len: int | None) -> Json:
    """Parse a body's JSON. A field that is null is left out."""
    check_value_counts(raw_body, context_len)
    try:
        fields = from_json(raw_body)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def validate_body(body_type: type[B], fields: Json) -> tuple[B, int]:
    """Returns the body, and how many unknown fields it ignores. Raises a 400 for the first bad field."""
    known_fields = {}
    num_ignored = 0
    for name, value in fields.items():
        if name in body_type.model_fields:
            known_fields[name] = value
        elif (accepted := body_type.unsupported_fields.get(name)) is not None:
            # The types are compared too, because False equals 0.
            if not any(type(value) is type(each) and value == each for each in accepted):
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
        elif body_type.ignores_unknown_fields:
            num_ignored += 1
        else:
            raise ApiError(400, f"unknown field {name[:64]!r}", name[:64], "unknown_parameter")
    try:
        return body_type.model_validate(known_fields), num_ignored
    except ValidationError as error:
        first_error = error.errors(include_input=False, include_url=False)[0]
        path = [str(part)[:64] for part in first_error["loc"]]
        raise ApiError(400, f"{'.'.join(path)}: {first_error['msg']}", path[0]) from error
