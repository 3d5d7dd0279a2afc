"""Reads a config's `quantization_config`, and refuses by name what p2pkv cannot run. It imports no torch.

In a checkpoint, each tensor's stored type says whether it is quantized, and its scale's shape says how. So
the lists of modules to skip are not read: their names often differ from the tensors'.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from p2pkv.models.checkpoint import read_json
from p2pkv.protocol.errors import SetupError

FP8_BLOCK = 128  # the outputs, and the inputs, that share a block's scale
MIN_GROUP = 32  # ranks must cut a matrix with scales along its inputs at a multiple of this

Scaling = Literal["tensor", "channel", "block", "mxfp4"]  # the first three are fp8
# The last two always run unquantized. A small matrix, such as a router, would save little and make other
# choices. One that is used head by head goes through torch's batched product, which takes no scales.
MatrixKind = Literal["dense", "experts", "small", "per head"]


@dataclass(frozen=True, kw_only=True)
class Quantization:
    method: str  # as `quant_method` and vLLM's `--quantization` name it
    dense: Scaling | None
    experts: Scaling
    quantizes_inputs: bool = True  # of the products with fp8 weights

    def scaling_of(self, kind: MatrixKind) -> Scaling | None:
        return {"dense": self.dense, "experts": self.experts}.get(kind)


FP8_WHILE_LOADING = Quantization(method="fp8", dense="tensor", experts="block")


def read_quantization(folder: Path, raw_config: dict[str, Any]) -> Quantization | None:
    """None if the weights are not quantized."""
    text_config = raw_config.get("text_config")
    settings = raw_config.get("quantization_config") or raw_config.get("compression_config")
    if not settings and isinstance(text_config, dict):
        settings = text_config.get("quantization_config")
    if not settings and (path := folder / "hf_quant_config.json").exists():  # ModelOpt's older place
        settings = _object(read_json(path), "quantization") | {"quant_method": "modelopt"}
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise SetupError(f"quantization_config must be a JSON object, not {settings!r}")

    algorithm = settings.get("quant_algo") or _object(settings, "quantization").get("quant_algo")
    match settings.get("quant_method", "modelopt" if algorithm else None):
        case "fp8":
            return _read_fp8(settings)
        case "compressed-tensors":
            return _read_compressed_tensors(settings)
        case "mxfp4":
            return Quantization(method="mxfp4", dense=None, experts="mxfp4")
        case "modelopt" if algorithm == "FP8":
            return Quantization(method="modelopt", dense="tensor", experts="tensor")
        case "modelopt":
            raise _unsupported(f"modelopt's {algorithm}")
        case None:
            raise SetupError("quantization_config has no quant_method")
        case method:
            raise _unsupported(method)


def with_flag(stored: Quantization | None, flag: str | None) -> Quantization | None:
    """The quantization that results from `--quantization`. It does not change a checkpoint that is in fp8."""
    if flag in (None, "None") or (stored and flag == stored.method):
        return stored
    if flag != "fp8":
        scheme = f"quantized with {stored.method}" if stored else "unquantized"
        raise SetupError(
            f"--quantization {flag} is only for checkpoints of that kind, and this one is {scheme}"
        )
    if stored and stored.experts == "mxfp4":
        raise SetupError("--quantization fp8 is for unquantized checkpoints, and this one is in MXFP4")
    return stored or FP8_WHILE_LOADING


def _read_fp8(settings: dict[str, Any]) -> Quantization:
    if settings.get("fmt", "e4m3") != "e4m3":
        raise _unsupported(f"fp8 in the format {settings['fmt']}")
    block_size = settings.get("weight_block_size")
    scaling = _block_scaling(block_size) if block_size else "tensor"
    return Quantization(method="fp8", dense=scaling, experts=scaling)


def _read_compressed_tensors(settings: dict[str, Any]) -> Quantization | None:
    if (sparsity := _object(settings, "sparsity_config").get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors with the sparsity {sparsity}")
    if settings.get("transform_config"):
        raise _unsupported("compressed-tensors with a transform_config")
    _require_fp8(settings, "kv_cache_scheme")
    groups_by_name = _object(settings, "config_groups")
    groups = [_object(groups_by_name, name) for name in groups_by_name]
    scalings: list[Scaling] = []
    for group in groups:
        _require_fp8(group, "weights")
        _require_fp8(group, "input_activations")
        if weights := _object(group, "weights"):
            scalings.append(_scaling_of_strategy(weights))
    if not scalings:  # it has only scales for the KV
        return None
    quantizes_inputs = all(group.get("input_activations") for group in groups if group.get("weights"))
    return Quantization(
        method="compressed-tensors", dense=scalings[0], experts=scalings[0], quantizes_inputs=quantizes_inputs
    )


def _require_fp8(settings: dict[str, Any], key: str) -> None:
    numbers = _object(settings, key)
    if numbers and (numbers.get("type"), numbers.get("num_bits")) != ("float", 8):
        raise _unsupported(f"compressed-tensors with {numbers.get('type')}{numbers.get('num_bits')} {key}")
    if not numbers.get("symmetric", True):
        raise _unsupported(f"compressed-tensors with asymmetric {key}")


def _scaling_of_strategy(weights: dict[str, Any]) -> Scaling:
    match weights.get("strategy", "tensor"):
        case "tensor":
            return "tensor"
        case "channel":
            return "channel"
        case "block":
            return _block_scaling(weights.get("block_structure"))
        case strategy:
            raise _unsupported(f"compressed-tensors with the strategy {strategy}")


def _block_scaling(block_size: object) -> Scaling:
    if block_size != [FP8_BLOCK, FP8_BLOCK]:
        raise _unsupported(f"fp8 in blocks of {block_size}")
    return "block"


def _object(settings: dict[str, Any], key: str) -> dict[str, Any]:
    value = settings.get(key) or {}
    if not isinstance(value, dict):
        raise SetupError(f"{key} in the quantization's settings must be a JSON object, not {value!r}")
    return value


def _unsupported(scheme: object) -> SetupError:
    return SetupError(
        f"quantization_config asks for {scheme}, which is not supported; p2pkv runs fp8 with a scale for "
        f"each tensor, channel or block of {FP8_BLOCK} x {FP8_BLOCK}, and experts in MXFP4"
    )
