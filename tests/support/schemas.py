"""Pydantic models of the kinds that clients send as schemas."""

import datetime
import enum
import ipaddress
import pathlib
import re
import uuid
from collections import Counter, deque
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Discriminator, Field, StringConstraints, Tag

Item = TypeVar("Item")


class Colour(enum.StrEnum):
    RED = "red"
    DOTTED = 'a.b "c"'


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    good: bool = True


class BlackFish(BaseModel):
    kind: Literal["fish"] = "fish"
    shade: Literal["black"] = "black"


class RedFish(BaseModel):
    kind: Literal["fish"] = "fish"
    shade: Literal[Colour.RED] = Colour.RED


class First(BaseModel):
    version: Literal[1] = Field(1, alias="v")


class Second(BaseModel):
    version: Literal[Level.HIGH] = Field(Level.HIGH, alias="v")


class Leaf(BaseModel):
    op: Literal["leaf"] = "leaf"


class Negation(BaseModel):
    op: Literal["not"] = "not"
    of: Annotated["Leaf | Negation", Field(discriminator="op")]


class Stop(BaseModel):
    op: Literal["stop"]


class Then(BaseModel):
    op: Literal["then"]
    next: Annotated["Stop | Then", Field(discriminator="op")]


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    left: "Tree | None" = Field(None, description="A reference with siblings.")
    children: list["Tree"] = Field([], max_length=2)


class Box(BaseModel, Generic[Item]):
    item: Item


class Point(NamedTuple):
    x: int
    y: float = 0


class Keywords(BaseModel):
    """Names and values that look like keywords."""

    format: Literal["path"]
    propertyNames: dict[str, str] = {"format": "path"}
    oneOf: Literal["$ref"]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Fish = Annotated[BlackFish | RedFish, Field(discriminator="shade")]


def by_kind(value):
    return "cat" if value.get("kind", "cat") == "cat" else "dog"


TYPES = {
    "tags with defaults": Pet,
    "tags in a list": list[Pet | None],
    "tags in two levels": Annotated[Cat | Fish, Field(discriminator="kind")],
    "tags that are numbers": Annotated[First | Second, Field(discriminator="version")],
    "recursive tags with defaults": Negation,
    "recursive tags": Then,
    "tags by a function": Annotated[
        Annotated[Cat, Tag("cat")] | Annotated[Dog, Tag("dog")], Discriminator(by_kind)
    ],
    "a union with no tag": Cat | Dog | int,
    "string keys": dict[str, int],
    "described keys": dict[Annotated[str, Field(description="a name")], int],
    "enum keys": dict[Colour, int],
    "literal keys": dict[Literal["a", "b"], Cat],
    "one literal key": dict[Literal["a"], int],
    "uuid keys": dict[uuid.UUID, int],
    "date keys": dict[datetime.date, int],
    "path keys": dict[pathlib.Path, int],
    "int keys": dict[int, int],
    "short keys": dict[Annotated[str, StringConstraints(min_length=1, max_length=3)], int],
    "patterned keys": dict[Annotated[str, StringConstraints(pattern="^[a-c]+$")], int],
    "a bounded dict": Annotated[dict[str, int], Field(min_length=1, max_length=2)],
    "a bounded dict of enum keys": Annotated[dict[Colour, int], Field(min_length=1)],
    "a counter": Counter[str],
    "enums": tuple[Colour, Level, Literal["a", 1, None, True]],
    "a decimal": Decimal,
    "money": Annotated[Decimal, Field(max_digits=5, decimal_places=2)],
    "decimal places": Annotated[Decimal, Field(decimal_places=2)],
    "decimal digits": Annotated[Decimal, Field(max_digits=4)],
    "a positive decimal": Annotated[Decimal, Field(gt=0)],
    "a fraction": Fraction,
    "a complex number": complex,
    "a uuid": uuid.UUID,
    "uuids by version": tuple[pydantic.UUID1, pydantic.UUID4, pydantic.UUID7],
    "times": tuple[datetime.datetime, datetime.date, datetime.time, datetime.timedelta],
    "an aware time": pydantic.AwareDatetime,
    "paths": tuple[pathlib.Path, pathlib.PurePosixPath],
    "a file": pydantic.FilePath,
    "a folder": pydantic.DirectoryPath,
    "a url": pydantic.AnyUrl,
    "an http url": pydantic.HttpUrl,
    "a dsn": pydantic.PostgresDsn,
    "addresses": tuple[ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.IPvAnyAddress],
    "bytes": bytes,
    "base64": tuple[pydantic.Base64Bytes, pydantic.Base64UrlBytes],
    "a secret": pydantic.SecretStr,
    "a size": pydantic.ByteSize,
    "json in a string": pydantic.Json[int],
    "any json": tuple[Any, pydantic.JsonValue],
    "tuples": tuple[tuple[int, ...], tuple[()], Point, deque[bool]],
    "a tree": Tree,
    "a generic model": Box[Box[Colour]],
    "bounded numbers": tuple[
        Annotated[int, Field(ge=-5, lt=500, multiple_of=5)],
        Annotated[float, Field(gt=0, le=1)],
        pydantic.NegativeInt,
    ],
    "bounded strings": Annotated[str, StringConstraints(min_length=2, max_length=5, pattern=r"^\w+$")],
    "a deprecated field": Annotated[int, Field(deprecated=True, examples=[1])],
    "keywords as names": Keywords,
}
# What cannot be enforced, and the word that the refusal must name.
UNENFORCEABLE = {
    "int enum keys": (dict[Level, int], "propertyNames"),
    "short patterned keys": (
        dict[Annotated[str, StringConstraints(pattern="^[a-c]+$", max_length=2)], int],
        "propertyNames",
    ),
    "interfaces": (ipaddress.IPv4Interface, "ipv4interface"),
    "a network": (ipaddress.IPv4Network, "ipv4network"),
    "a regex": (re.Pattern, "regex"),
    "a set of strings": (set[str], "uniqueItems"),
    "a set of enums": (set[Colour], "uniqueItems"),
}
# Types whose validators ask for more than their schemas say, such as a file that exists.
STRICTER_THAN_THEIR_SCHEMAS = {
    "int keys",
    "patterned keys",
    "a decimal",
    "money",
    "decimal places",
    "decimal digits",
    "a positive decimal",
    "a complex number",
    "times",
    "an aware time",
    "a file",
    "a folder",
    "a url",
    "an http url",
    "a dsn",
    "a size",
    "json in a string",
}
