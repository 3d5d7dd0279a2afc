"""A profile: what one worker can hold, and how long its steps take. It is a stored format, in JSON."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

from msgspec import DecodeError, Meta, Struct, json

from p2pkv.bench.saving import save
from p2pkv.protocol.control import MAX_RANKS
from p2pkv.protocol.costs import CostModel
from p2pkv.protocol.errors import SetupError

VERSION = 1
SHIPPED_FOLDER = Path(__file__).parent / "profiles"
MAX_FILE_BYTES = 1 << 20

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
SizeOrZero = Annotated[int, Meta(ge=0, le=1 << 24)]
Bytes = Annotated[int, Meta(ge=0, le=1 << 40)]
Seconds = Annotated[float, Meta(ge=0, le=1e6)]


class StepCosts(Struct, frozen=True, forbid_unknown_fields=True):
    """The fields of `CostModel`. That one is a message, and may change with the protocol."""

    products_s: Annotated[tuple[Annotated[float, Meta(gt=0, le=1e6)], ...], Meta(min_length=2, max_length=64)]
    per_chunk_s: Seconds
    per_context_token_s: Seconds
    per_attention_pair_s: Seconds

    def __post_init__(self) -> None:
        if list(self.products_s) != sorted(self.products_s):
            raise ValueError("products_s must not fall")

    def model(self) -> CostModel:
        return CostModel(
            self.products_s, self.per_chunk_s, self.per_context_token_s, self.per_attention_pair_s
        )


class OtherCache(Struct, frozen=True, forbid_unknown_fields=True):
    """A cache group beside that of full attention."""

    kind: Literal["window", "state"]
    num_tokens_to_resume: Size
    num_blocks: SizeOrZero  # for states, these are the snapshots
    bytes_per_token: Bytes  # for states, of a whole one

    def __post_init__(self) -> None:
        if self.kind == "window" and not self.num_blocks:
            raise ValueError("a cache of windows needs blocks")


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int
    model: str
    flags: list[str]  # the worker's, where they differ from their defaults
    hardware: str
    is_gpu: bool  # only there does a step run while the host plans the next
    tensor_parallel_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    max_model_len: Size
    max_num_seqs: Size
    max_num_batched_tokens: Size
    block_size: Size
    num_blocks: Size
    num_host_blocks: SizeOrZero
    prefix_caching: bool
    kv_bytes_per_token: Bytes
    other_caches: Annotated[list[OtherCache], Meta(max_length=2)]
    costs: StepCosts
    request_overhead_s: Seconds  # what HTTP and the messages add to the first token

    def __post_init__(self) -> None:
        if self.block_size < 8 or self.block_size.bit_count() != 1:
            raise ValueError("block_size must be a power of two from 8")

    def flag_value(self, name: str) -> str | None:
        return next((value for flag, value in pairwise(self.flags) if flag == name), None)


class _Versioned(Struct):
    version: int


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED_FOLDER.glob("*.json"))


def read_profile(name: str) -> Profile:
    """`name` is a file, or one of the profiles that come with p2pkv."""
    path = Path(name)
    if name in shipped_names() and not path.is_file():
        path = SHIPPED_FOLDER / f"{name}.json"
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES)
        version = json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise SetupError(
                f"{name} is a profile of version {version}, and this p2pkv reads version {VERSION}"
            )
        return json.decode(text, type=Profile)
    except OSError as error:
        raise SetupError(
            f"cannot read the profile {name}: {error.strerror}. `p2pkv profile` makes one, and these come "
            f"with p2pkv: {', '.join(shipped_names())}"
        ) from error
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{name} is no profile, which is JSON in UTF-8 of under 1 MiB: {error}") from error


def write_profile(profile: Profile, path: Path) -> None:
    save(path, json.format(json.encode(profile)) + b"\n")
