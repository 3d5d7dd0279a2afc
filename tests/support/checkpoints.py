"""Small random checkpoints, made by transformers, and transformers' own answers from them."""

import threading
from copy import deepcopy
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from p2pkv.models.loading.dummy import fill_dummy
from p2pkv.models.shards import WeightShard

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 384  # more than the tokenizer has, as in most real checkpoints
EOS = [1, 2]
CONTEXT = 2048
TOKEN_BYTES = 3 * 2 * 2 * 16 * 4  # a token's KV in the Llama: layers, KV heads, K and V, head_dim, float32
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ mood | default('') }}{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOW = 24  # no multiple of the larger blocks
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 64,
}
GRANITE_FACTORS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 0.7,
    "rms_norm_eps": 0.01,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
GATED_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 32,
}
# What each family's checkpoint sets besides the shape in `make`.
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "qwen2": {"tie_word_embeddings": True, "num_attention_heads": 6, "hidden_size": 96},
    "qwen3": {"head_dim": 32},
    "mamba2": {
        "num_hidden_layers": 2,
        "num_heads": 4,
        "head_dim": 32,
        "n_groups": 2,
        "state_size": 16,
        "chunk_size": 16,
        "use_bias": True,
    },
    "granitemoehybrid": {
        "num_hidden_layers": 4,
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        **GRANITE_FACTORS,
    },
    "granite": GRANITE_FACTORS | {"mlp_bias": True},
    "granitemoe": GRANITE_FACTORS | EXPERTS,
    "mistral": {"sliding_window": WINDOW},
    "mixtral": EXPERTS,
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "glm4_moe": SIGMOID_EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "qwen3_next": DELTA_NET | GATED_EXPERTS | {"mlp_only_layers": [1], "attention_bias": True},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | GATED_EXPERTS,
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "q_lora_rank": 48,
        "kv_lora_rank": 40,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "rope_parameters": YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.7},
        **SIGMOID_EXPERTS,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 48,
        **SIGMOID_EXPERTS,
    },
    "gpt_oss": EXPERTS
    | {"head_dim": 16, "sliding_window": WINDOW, "swiglu_limit": 1.5, "rope_parameters": YARN_ROPE},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "tie_word_embeddings": False,  # or each token would only predict itself
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
        },
    },
}

# While it loads, transformers patches its own classes. Two loads at once can leave weights untied for good.
_loading_lock = threading.Lock()


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|start|>", "<|end|>", "<|stop|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        ["the prefill worker hands a request over, and decode continues it é 世界"], trainer
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE
    )


def make(family, folder, seed=0, **changes):
    """Save a random model and a tokenizer in the folder. `changes` override its config."""
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.15,  # large enough that a damaged prompt changes the answer
        "eos_token_id": EOS[0],
        "bos_token_id": 0,
    }
    torch.manual_seed(seed)
    known_settings = vars(transformers.AutoConfig.for_model(family))
    shape = {name: value for name, value in shape.items() if name in known_settings}
    config = transformers.AutoConfig.for_model(family, **deepcopy(shape | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # With transformers' initial values, every head forgets at once, which would hide a wrong state.
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-6, 1, len(parameter))
        # transformers starts all norms at 1 and all biases at 0, which would hide two that were swapped.
        if parameter.dim() == 1 or not parameter.any():
            parameter.data += 0.2 * torch.randn_like(parameter)
        # Each head's sink is different, and large enough to outweigh several keys.
        if name.endswith("sinks"):
            parameter.data += torch.linspace(0, 4, len(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(6.9, 7.1)
    model.generation_config.eos_token_id = EOS
    model.save_pretrained(folder, max_shard_size="200KB")
    tokenizer().save_pretrained(folder)
    return folder


def reference(model):
    """transformers' model in float32, for a folder or a name on the hub."""
    with _loading_lock:
        return _load_reference(model)


@cache
def _load_reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def greedy(model, prompt, max_tokens, ignore_eos=False):
    return list(_greedy(model, tuple(prompt), max_tokens, ignore_eos))


@cache
def _greedy(model, prompt, max_tokens, ignore_eos):
    ids = torch.tensor([prompt])
    options = {"eos_token_id": []} if ignore_eos else {}
    output = reference(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        pad_token_id=0,
        **options,
    )
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def assert_greedy(model, prompt, output, max_tokens, ignore_eos=False):
    """As `output == greedy(...)`, but in one forward pass."""
    own = reference(model)
    logits = own(torch.tensor([prompt + output[:-1]]), use_cache=False).logits[0]
    assert output == logits[len(prompt) - 1 :].argmax(1).tolist()
    eos_ids = [] if ignore_eos else torch.tensor(own.generation_config.eos_token_id).flatten().tolist()
    lengths = (length for length, token in enumerate(output, 1) if token in eos_ids)
    assert len(output) == min(next(lengths, max_tokens), max_tokens)


def random_prompt(length, seed, vocab=VOCAB):
    return torch.randint(3, vocab, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def logprob_gap(model, prompt, output):
    """Feed the output to the reference, and return its tokens' largest gap to the reference's best."""
    ids = torch.tensor([prompt + output[:-1]], device=model.device)
    logits = model(ids, logits_to_keep=len(output)).logits[0].float()
    chosen = logits.gather(1, torch.tensor(output, device=model.device)[:, None])[:, 0]
    return float((logits.max(1).values - chosen).max())


@torch.no_grad()
def with_dummy_weights(
    folder, dtype, device, quantize=lambda name, weight: weight, reference_dtype=torch.float32
):
    """transformers' model, holding the weights that `--load-format dummy` makes in `dtype`."""
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=reference_dtype
        )
    selection_biases = [each for each in model.named_buffers() if each[0].endswith("correction_bias")]
    for name, parameter in *model.named_parameters(), *selection_biases:
        rounded = torch.empty_like(parameter, dtype=dtype)
        fill_dummy(WeightShard.unsplit(name, rounded))
        parameter.copy_(quantize(name, rounded))
    return model.eval()
