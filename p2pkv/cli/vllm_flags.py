"""The well-known flags of `vllm serve` that p2pkv has no setting for.

Such a flag is accepted only with a value that describes what p2pkv does anyway.
"""

from dataclasses import dataclass

from p2pkv.protocol.logprobs import MAX_TOP_LOGPROBS

ON = "true"
OFF = "false"

ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-cc": "--compilation-config",
    "-q": "--quantization",
    "--tensor-parallel": "--tensor-parallel-size",  # vLLM takes any unique prefix, and this one is common
}


@dataclass(frozen=True)
class VllmFlag:
    reason: str  # what p2pkv does, as a clause that explains both a refusal and an acceptance
    honoured: tuple[str, ...]
    is_switch: bool

    def refusal(self, spelling: str) -> str:
        return f"p2pkv lacks vLLM's {spelling}: {self.reason}"


def _valued(flags: str, reason: str, *honoured: str) -> dict[str, VllmFlag]:
    return dict.fromkeys(flags.split(), VllmFlag(reason, honoured, is_switch=False))


def _switches(flags: str, reason: str, *honoured: str) -> dict[str, VllmFlag]:
    return dict.fromkeys(flags.split(), VllmFlag(reason, honoured, is_switch=True))


_TEXT_ONLY = "only text is served, also of a multimodal model"
_SHARED_STEPS = "only short prompts take a part of a long prompt's steps, and at most half"
_NO_LORA = "adapters must be merged into the checkpoint"
_NO_PROMPT_LOGS = "no log contains a prompt or an output"
_HF_FORMAT_ONLY = "only checkpoints and tokenizers in the Hugging Face format are read"

VLLM_FLAGS = {
    # The model.
    **_switches("--trust-remote-code", "a checkpoint's own code is never run", ON, OFF),
    **_valued("--task --runner", "models are served only to generate text", "auto", "generate"),
    **_valued("--convert", "models are served only to generate text", "auto", "none"),
    **_valued("--model-impl", "each family has one built-in implementation", "auto"),
    **_valued("--tokenizer-mode --config-format", _HF_FORMAT_ONLY, "auto", "hf"),
    **_valued("--tokenizer-revision", "--revision also applies to the model's own tokenizer"),
    **_valued("--hf-token", "the token is read from the variable HF_TOKEN"),
    **_valued("--rope-theta", "give rope_theta in --hf-overrides"),
    **_switches("--language-model-only", _TEXT_ONLY, ON),
    **_valued(
        "--limit-mm-per-prompt --mm-processor-kwargs --mm-encoder-tp-mode --mm-processor-cache-gb "
        "--mm-processor-cache-type --media-io-kwargs --allowed-local-media-path",
        _TEXT_ONLY,
    ),
    **_switches("--enable-lora", _NO_LORA, OFF),
    **_valued("--lora-modules --max-loras --max-lora-rank --max-cpu-loras", _NO_LORA),
    # Parallelism.
    **_valued(
        "--pipeline-parallel-size --decode-context-parallel-size",
        "a model is split only by --tensor-parallel-size",
        "1",
    ),
    **_valued(
        "--data-parallel-size",
        "replicas are workers, which `p2pkv serve` counts with --prefill, --decode and --colocated",
        "1",
    ),
    **_switches("--disable-custom-all-reduce", "ranks always use torch's own collectives", ON, OFF),
    **_valued("--distributed-executor-backend", "a worker's ranks are processes on one machine", "mp"),
    **_valued(
        "--api-server-count", "each `p2pkv proxy` is one API server, and a fleet may have several", "1"
    ),
    **_valued(
        "--kv-transfer-config", "prefill and decode workers exchange KV by themselves; see --transport"
    ),
    # Memory.
    **_switches("--calculate-kv-scales", "scales for KV come from the checkpoint, or else are 1", OFF),
    **_valued("--mamba-ssm-cache-dtype", "recurrent states are kept in float32", "auto", "float32"),
    **_valued("--mamba-cache-mode", "snapshots of recurrent states are taken at block boundaries", "align"),
    **_valued("--num-gpu-blocks-override --kv-cache-memory-bytes", "--num-blocks sets the KV pool's size"),
    **_valued(
        "--swap-space",
        "a preempted request is recomputed, and --kv-offloading-size keeps KV in host memory",
        "0",
    ),
    **_valued("--cpu-offload-gb", "all weights stay on the device", "0"),
    # Execution.
    **_valued(
        "--compilation-config --optimization-level --cuda-graph-sizes --cudagraph-capture-sizes "
        "--max-cudagraph-capture-size --max-seq-len-to-capture",
        "torch.compile is not used, and the CUDA graphs follow from --max-num-seqs",
    ),
    **_valued("--attention-backend", "there is one set of attention kernels"),
    **_switches("--enable-chunked-prefill", "prompts are always chunked to --max-num-batched-tokens", ON),
    **_valued("--long-prefill-token-threshold", _SHARED_STEPS, "0"),
    **_valued("--max-num-partial-prefills --max-long-partial-prefills", _SHARED_STEPS),
    **_switches("--async-scheduling", "a worker on a GPU always plans a step while the last one runs", ON),
    **_valued(
        "--speculative-config --speculative-model --num-speculative-tokens",
        "there is no speculative decoding",
    ),
    # Generation.
    **_valued("--seed", "each request has its own `seed` field"),
    **_valued("--max-logprobs", f"the limit is always {MAX_TOP_LOGPROBS}", str(MAX_TOP_LOGPROBS)),
    **_valued("--logprobs-mode", "log-probs are always the model's own", "raw_logprobs"),
    **_valued("--guided-decoding-backend", "llguidance enforces every grammar", "auto", "guidance"),
    **_valued("--structured-outputs-config", "llguidance enforces every grammar, and has no settings"),
    **_valued("--logits-processors --tool-parser-plugin --reasoning-parser-plugin", "there are no plugins"),
    **_valued("--chat-template-content-format", "the form of a message's content cannot be chosen", "auto"),
    **_valued("--default-chat-template-kwargs", "each request has its own `chat_template_kwargs` field"),
    **_valued("--response-role", "replies always have the role assistant", "assistant"),
    # HTTP.
    **_switches("--enable-prompt-tokens-details", "usage always counts the cached tokens", ON),
    **_switches("--enable-request-id-headers", "a generated reply always has an X-Request-Id header", ON),
    **_valued(
        "--allowed-methods --allowed-headers", "--allowed-origins allows every method and header", '["*"]'
    ),
    **_switches(
        "--allow-credentials", "no cookies are used, and a page may send the API key without it", OFF
    ),
    **_switches("--enable-ssl-refresh", "certificates are read once, when the proxy starts", OFF),
    **_valued("--uds", "the API listens only on --host and --port"),
    **_valued("--root-path --middleware", "that is left to a gateway in front of the proxy"),
    **_switches("--enable-sleep-mode", "a worker keeps its memory until it exits", OFF),
    # Logs.
    **_switches("--disable-log-requests", _NO_PROMPT_LOGS, ON),
    **_switches("--enable-log-requests --enable-log-outputs", _NO_PROMPT_LOGS, OFF),
    **_valued("--max-log-len", _NO_PROMPT_LOGS),
    **_switches("--disable-log-stats", "statistics are never logged, and are always in /metrics", ON, OFF),
    **_switches(
        "--disable-uvicorn-access-log", "there is no access log, and --log-level governs the others", ON, OFF
    ),
    **_valued("--uvicorn-log-level", "--log-level sets how much is logged"),
    **_valued("--otlp-traces-endpoint", "no traces are exported"),
}
