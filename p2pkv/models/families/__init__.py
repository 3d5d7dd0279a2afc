"""The registry of model families, and whether a checkpoint belongs to one.

Nothing here imports torch or transformers, or reads more than the config. So the proxy and the commands
can ask quickly, and before any weights are downloaded.
"""

from pathlib import Path
from typing import Any

from p2pkv.models.checkpoint import read_json
from p2pkv.models.families.deepseek_v3 import DeepseekV3
from p2pkv.models.families.gemma3 import Gemma3
from p2pkv.models.families.glm4_moe import Glm4Moe
from p2pkv.models.families.gpt_oss import GptOss
from p2pkv.models.families.granite import Granite
from p2pkv.models.families.granite_moe import GraniteMoe
from p2pkv.models.families.granite_moe_hybrid import GraniteMoeHybrid
from p2pkv.models.families.llama import Llama
from p2pkv.models.families.mamba2 import Mamba2
from p2pkv.models.families.mistral import Mistral
from p2pkv.models.families.mixtral import Mixtral
from p2pkv.models.families.nemotron_h import NemotronH
from p2pkv.models.families.qwen2 import Qwen2
from p2pkv.models.families.qwen3 import Qwen3
from p2pkv.models.families.qwen3_5 import Qwen35, Qwen35Moe
from p2pkv.models.families.qwen3_moe import Qwen3Moe
from p2pkv.models.families.qwen3_next import Qwen3Next
from p2pkv.models.family import Family
from p2pkv.models.overrides import apply_overrides
from p2pkv.models.quantization import read_quantization
from p2pkv.protocol.errors import SetupError

FAMILIES: tuple[Family, ...] = (
    Llama(),
    Mistral(),
    Mixtral(),
    Qwen2(),
    Qwen3(),
    Qwen3Moe(),
    Qwen3Next(),
    Qwen35(),
    Qwen35Moe(),
    DeepseekV3(),
    Gemma3(),
    Glm4Moe(),
    GptOss(),
    Granite(),
    GraniteMoe(),
    GraniteMoeHybrid(),
    Mamba2(),
    NemotronH(),
)
# The frequencies of these do not change with a sequence's length, so cached keys stay valid.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_supported(folder: Path, hf_overrides: str | None = None) -> dict[str, Any]:
    """`config.json` with the overrides. Raises `SetupError` if it shows that p2pkv cannot run the model."""
    raw_config = apply_overrides(read_json(folder / "config.json"), hf_overrides)
    text_config = _text_config(raw_config)
    if text_config.get("index_topk"):
        raise SetupError(
            "the config sets index_topk, but sparse attention (DeepSeek-V3.2 and later) is not supported"
        )
    family = find_family(raw_config)
    family.check_supported(text_config)
    read_quantization(folder, raw_config)
    if family.uses_rope(text_config):
        _check_rope(text_config, family)
    return raw_config


def describe_shape(folder: Path, hf_overrides: str | None = None) -> str:
    """A short description, by which a proxy notices workers that run another size of the same family."""
    raw_config = read_supported(folder, hf_overrides)
    text_config = _text_config(raw_config)
    num_layers = text_config.get("num_hidden_layers")
    return f"{raw_config['model_type']} with {num_layers} layers of width {text_config.get('hidden_size')}"


def find_family(raw_config: dict[str, Any]) -> Family:
    model_type = raw_config.get("model_type")
    architectures = raw_config.get("architectures") or [None]
    if not isinstance(architectures, list):
        architectures = [architectures]

    for family in FAMILIES:
        wrapper = family.multimodal_wrapper
        if model_type in (family.model_type, *family.other_model_types):
            expected = family.architecture
        elif wrapper and wrapper.model_type == model_type:
            expected = wrapper.architecture
            text_type = _text_config(raw_config).get("model_type", family.model_type)
            if text_type != family.model_type:
                raise _unsupported(f"{expected} around another text model", text_type)
        else:
            continue
        for architecture in architectures:
            if architecture and not _generates_text(str(architecture), expected):
                raise _unsupported(architecture, model_type)
        return family
    raise _unsupported(architectures[0] or model_type, model_type)


def _text_config(raw_config: dict[str, Any]) -> dict[str, Any]:
    text_config = raw_config.get("text_config")
    return text_config if isinstance(text_config, dict) else raw_config


def _unsupported(architecture: object, model_type: object) -> SetupError:
    supported = [family.architecture for family in FAMILIES]
    supported += [family.multimodal_wrapper.architecture for family in FAMILIES if family.multimodal_wrapper]
    return SetupError(
        f"the architecture {architecture} (model_type {model_type}) is not supported; "
        f"p2pkv runs {', '.join(supported)}"
    )


def _generates_text(architecture: str, expected: str) -> bool:
    """Trainers add to the class's name, such as an `FSDP` prefix, and old checkpoints differ in its case.

    A base model is accepted too, because it can generate text if its LM head is tied to its embedding.
    """
    name = architecture.lower()
    causal_lm = expected.lower()
    base_model = causal_lm.removesuffix("forcausallm") + "model"
    return causal_lm in name or name == base_model


def _check_rope(raw_config: dict[str, Any], family: Family) -> None:
    rope = raw_config.get("rope_scaling") or raw_config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise SetupError(f"the RoPE settings must be a JSON object, not {rope!r}")
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    for settings in by_layer_type or [rope]:
        rope_type = settings.get("rope_type", settings.get("type", "default"))
        if rope_type not in ROPE_TYPES:
            raise SetupError(f"the RoPE type {rope_type} is not supported, only {', '.join(ROPE_TYPES)}")
        # Older checkpoints have the factor at the top level.
        factor = settings.get("partial_rotary_factor", raw_config.get("partial_rotary_factor"))
        if factor not in (None, 1) and not family.has_partial_rope:
            raise SetupError(
                f"{family.architecture} has no partial_rotary_factor, but the config sets {factor}"
            )
