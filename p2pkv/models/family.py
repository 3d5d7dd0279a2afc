"""What a model family has to say about its checkpoints.

The proxy and the commands import the families too, so neither this file nor a family's may import torch or
transformers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from p2pkv.models.sublayer_configs import LayerConfig


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """What checkpoints call the modules around the layers. Each sublayer's config names its own."""

    base_model: str  # the prefix of every tensor's name, except the LM head's
    embedding: str
    layers: str  # the names within layer 3 start with this and ".3."
    final_norm: str
    # Parts of tensors' names as some checkpoints store them, and what replaces each to give the usual name.
    renames: dict[str, str] = field(default_factory=dict)
    # Modules that are left unread without a warning: those for images, and those that draft tokens.
    skipped: tuple[str, ...] = (
        "model.vision_tower",
        "model.visual",
        "model.multi_modal_projector",
        "model.mtp",
    )

    def skipping_layers(self, indexes: range) -> "ModuleNames":
        """Some checkpoints number the layers that draft tokens on from the model's own."""
        return replace(self, skipped=(*self.skipped, *(f"{self.layers}.{index}" for index in indexes)))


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
    norm_weight_offset: float = 0  # added to the stored weights of every RMS norm
    residual_in_float32: bool = False
    embedding_multiplier: float = 1
    residual_multiplier: float = 1  # applied to each sublayer's output
    logits_divisor: float = 1


class MultimodalWrapper(NamedTuple):
    """A kind of checkpoint that has one of a family's models as its `text_config`, beside other parts."""

    model_type: str
    architecture: str


class Family(ABC):
    """A family raises `SetupError` for every setting that p2pkv would compute wrongly, and names it."""

    model_type: str  # as in `config.json`
    other_model_types: tuple[str, ...] = ()  # of checkpoints that differ from it only in this name
    architecture: str  # the name of transformers' class that generates text
    multimodal_wrapper: MultimodalWrapper | None = None
    default_dtype = "float32"  # of a checkpoint whose config names none
    has_partial_rope = False  # whether transformers' model obeys `partial_rotary_factor`

    def check_supported(self, raw_config: dict[str, Any]) -> None:
        """Refuse what `config.json` alone shows to be unsupported. This runs before any weights download.

        Here and in the other methods, the config of a multimodal checkpoint is that of its text model.
        """
        return None

    def uses_rope(self, raw_config: dict[str, Any]) -> bool:
        """Whether the RoPE settings in `config.json` apply, if it has any."""
        return True

    @abstractmethod
    def read_decoder(self, config: Any) -> DecoderConfig:
        """Describe the model. `config` is transformers' config object, which has filled in the defaults."""
