"""Which checkpoints we run at all. This needs no transformers, so it can be asked before a download."""

from pathlib import Path
from typing import Any, NamedTuple

from p2pkv.models.checkpoint import read_json
from p2pkv.protocol.errors import SetupError

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Mamba2ForCausalLM": "mamba2",
    "GraniteMoeHybridForCausalLM": "granitemoehybrid",
}
ROPE_TYPES = ("default", "llama3")


class Names(NamedTuple):
    """What checkpoints call the parts whose names differ between families."""

    base_model: str = "model"  # all names but the head's start with it
    embedding: str = "model.embed_tokens.weight"
    final_norm: str = "model.norm.weight"
    layers: str = "model.layers"
    mixer_norm: str = "input_layernorm.weight"  # before attention or Mamba2
    mamba: str = "mamba"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"


NAMES = dict.fromkeys(ARCHITECTURES.values(), Names()) | {
    "mamba2": Names(
        "backbone",
        "backbone.embeddings.weight",
        "backbone.norm_f.weight",
        "backbone.layers",
        "norm.weight",
        "mixer",
    ),
    "granitemoehybrid": Names(
        gate="shared_mlp.input_linear", up="shared_mlp.input_linear", down="shared_mlp.output_linear"
    ),
}


def read_supported(folder: Path) -> dict[str, Any]:
    """The content of `config.json`."""
    raw = read_json(folder / "config.json")
    family = raw.get("model_type")
    names = raw.get("architectures") or [None]
    for name in names if isinstance(names, list) else [names]:
        if family not in ARCHITECTURES.values() or (name and not _generates_text(str(name), str(family))):
            raise SetupError(
                f"the architecture {name or family} (model_type {family}) is not supported; "
                f"p2pkv runs {', '.join(ARCHITECTURES)}"
            )
    if family == "granitemoehybrid" and (experts := raw.get("num_local_experts", "unset")) != 0:
        raise SetupError(
            f"a mixture of experts is not supported: num_local_experts is {experts}, and must be 0"
        )
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise SetupError(f"quantization is not supported, and quantization_config asks for {method}")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope
    uses_rope = family != "granitemoehybrid" or raw.get("position_embedding_type") == "rope"
    if uses_rope and kind not in ROPE_TYPES:
        raise SetupError(f"the RoPE type {kind} is not supported, only {' and '.join(ROPE_TYPES)}")
    return raw


def _generates_text(architecture: str, family: str) -> bool:
    """A base model will do if its head is tied. Trainers add to the name, as in `FSDPLlamaForCausalLM`."""
    name = architecture.lower()  # the first Llama checkpoints wrote `LLaMAForCausalLM`
    return f"{family}forcausallm" in name or name == f"{family}model"


def describe_shape(folder: Path) -> str:
    """Enough to tell a proxy for one size of a family from workers that run another."""
    raw = read_supported(folder)
    return f"{raw['model_type']} with {raw.get('num_hidden_layers')} layers of width {raw.get('hidden_size')}"
