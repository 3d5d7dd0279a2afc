"""Quantized copies of a checkpoint, as their publishers save them, and transformers with KV in fp8."""

import json
import re
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import DynamicCache
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import reference

FP8 = torch.float8_e4m3fn
MATRIX_NAME = re.compile(r"layers\..*(_proj(_qkvz?|_z|_with_mqa)?|\.w[123]|put_linear)(\.weight)?$")
FP8_NUMBERS = {"type": "float", "num_bits": 8, "symmetric": True}


def compressed_tensors(weights, input_activations=FP8_NUMBERS, **others):
    group = {"targets": ["Linear"], "weights": FP8_NUMBERS | weights, "input_activations": input_activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


CONFIGS = {
    "tensor": compressed_tensors({"strategy": "tensor"}),
    "channel": compressed_tensors({"strategy": "channel"}),
    "block": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}


def read_weights(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def save_copy(source, target, weights, **config_changes):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | config_changes))
    return target


def to_fp8(weight, scaling, headroom=4):
    """The values, their scales, and what they stand for. Each scale is up to `headroom` times too large."""
    *_, num_outputs, num_inputs = weight.shape
    rows, columns = {"tensor": (num_outputs, num_inputs), "channel": (1, num_inputs), "block": (128, 128)}[
        scaling
    ]
    padded = F.pad(weight.abs(), (0, -num_inputs % columns, 0, -num_outputs % rows))
    largest = padded.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)
    scales = largest / 448 * headroom ** torch.rand_like(largest)
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :num_outputs, :num_inputs]
    values = (weight * (1 / spread)).clamp(-448, 448).to(FP8)
    return values, scales, values.float() * spread


def make(plain, scheme, kept=(), config=None):
    """Save a quantized checkpoint beside `plain`, and one of its dequantized weights. Returns both folders.

    Tensors whose names contain any of `kept` stay as they are.
    """
    torch.manual_seed(0)
    stored = {}
    dequantized = read_weights(plain)
    for name, weight in dequantized.items():
        is_kept = any(part in name for part in kept) or (scheme == "mxfp4" and ".experts." not in name)
        if is_kept or not MATRIX_NAME.search(name):
            stored[name] = weight
        elif scheme == "mxfp4":
            num_experts, num_inputs, num_outputs = weight.shape
            shape = num_experts, num_outputs, num_inputs // 32
            blocks = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = stored[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
            dequantized[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        else:
            stored[name], scales, dequantized[name] = to_fp8(weight, scheme)
            stored[name + ("_scale_inv" if scheme == "block" else "_scale")] = (
                scales.flatten() if scheme == "tensor" else scales
            )
    quantized = save_copy(
        plain, plain.with_name("quantized"), stored, quantization_config=config or CONFIGS[scheme]
    )
    return quantized, save_copy(plain, plain.with_name("dequantized"), dequantized)


def with_kv_scales(plain, folder, k_name="k_scale", v_name="v_scale"):
    """Save a copy whose layers have scales for their KV. Returns its folder, and each layer's pair."""
    weights = read_weights(plain)
    scales = {}
    for name in sorted(weights):
        if match := re.fullmatch(r"(.*layers\.(\d+)\.self_attn)\.k_proj\.weight", name):
            layer = int(match[2])
            scales[layer] = 0.05 + 0.02 * layer, 3 + layer
            weights[f"{match[1]}.{k_name}"], weights[f"{match[1]}.{v_name}"] = map(
                torch.tensor, map(float, scales[layer])
            )
    return save_copy(plain, folder, weights), scales


class _RoundingCache(DynamicCache):
    """It always stores KV as fp8 would if `stores_fp8`. Attention also reads the new KV so if `reads_fp8`."""

    scales = None
    stores_fp8 = False
    reads_fp8 = False

    def update(self, keys, values, layer, *others, **options):
        exact = keys, values
        scales = self.scales[layer] if self.scales else (1, 1)
        rounded = [
            (x / scale).clamp(-448, 448).to(FP8).float() * scale
            for x, scale in zip(exact, scales, strict=True)
        ]
        held = super().update(*(rounded if self.stores_fp8 else exact), layer, *others, **options)
        new = rounded if self.reads_fp8 else exact
        return [torch.cat((x[:, :, : -keys.shape[2]], own), dim=2) for x, own in zip(held, new, strict=True)]


@torch.no_grad()
def logprobs_with_fp8_kv(folder, prompt, output, prefill_fp8, decode_fp8, scales=None):
    """transformers' log-prob of each output token, if prefill and decode keep their KV in these ways."""
    model = reference(folder)
    cache = _RoundingCache(config=model.config)
    cache.scales = scales
    cache.reads_fp8 = prefill_fp8
    cache.stores_fp8 = prefill_fp8 or decode_fp8
    logits = [model(torch.tensor([prompt]), cache=cache).logits[0, -1]]
    cache.reads_fp8 = cache.stores_fp8 = decode_fp8
    for token in output[:-1]:
        logits.append(model(torch.tensor([[token]]), cache=cache).logits[0, -1])
    return torch.stack(logits).log_softmax(1)[range(len(output)), output]


def assert_rounds_kv(folder, cases, prefill_fp8, decode_fp8, scales=None):
    """Each case is a prompt, an output and its log-probs.

    The last bit of a key can decide how it rounds, so the results are not equal. They must be far nearer to
    transformers with the same rounding than to transformers without it.
    """
    errors = torch.zeros(2)
    for prompt, output, logprobs in cases:
        for index, formats in enumerate([(prefill_fp8, decode_fp8), (False, False)]):
            expected = logprobs_with_fp8_kv(folder, prompt, output, *formats, scales)
            errors[index] += (torch.tensor(logprobs) - expected).abs().sum()
    with_rounding, without_rounding = errors.tolist()
    assert with_rounding < without_rounding / 4
