"""What a model family has to say about its checkpoints.

The proxy and the commands import the families too, so neither this file nor a family's may import torch or
transformers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from p2pkv.models.sublayer_configs import LayerConfig


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """What checkpoints call the modules around the layers. Each sublayer's config names its own."""

    base_model: str  # the prefix of every tensor's name, except the LM head's
    embedding: str
    layers: str  # the names within layer 3 start with this and ".3."
    final_norm: str
    tensor_aliases: dict[str, str] = field(default_factory=dict)  # from an older name to the usual one


# Most families' checkpoints use these.
USUAL_NAMES = ModuleNames(
    base_model="model",
    embedding="model.embed_tokens",
    layers="model.layers",
    final_norm="model.norm",
)


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Everything between a model's token ids and its logits."""

    names: ModuleNames
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    max_positions: int | None  # None if the model has no limit of its own
    residual_in_float32: bool = False
    embedding_multiplier: float = 1
    residual_multiplier: float = 1  # applied to each sublayer's output
    logits_divisor: float = 1


class Family(ABC):
    """A family raises `SetupError` for every setting that p2pkv would compute wrongly, and names it."""

    model_type: str  # as in `config.json`
    architecture: str  # the name of transformers' class that generates text

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        """Refuse what `config.json` alone shows to be unsupported. This runs before any weights download."""
        return None

    def uses_rope(self, raw_config: dict[str, Any]) -> bool:
        """Whether the RoPE settings in `config.json` apply, if it has any."""
        return True

    @abstractmethod
    def read_decoder(self, config: Any) -> DecoderConfig:
        """Describe the model. `config` is transformers' config object, which has filled in the defaults."""
