"""The load tester's flags. They have the names and the meanings of those of `vllm bench serve`."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from p2pkv.protocol.errors import SetupError

Dataset = Literal["random", "prefix_repetition", "sharegpt", "custom", "timed_trace"]

LATENCIES = "ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue"
GOODPUT_LATENCIES = "ttft", "tpot", "itl", "e2el"
SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
# A flag that starts with one of these prefixes applies only to the listed datasets.
_DATASETS_BY_FLAG_PREFIX: dict[str, tuple[Dataset, ...]] = {
    "random_": ("random",),
    "prefix_repetition_": ("prefix_repetition",),
    "sharegpt_": ("sharegpt",),
    "custom_": ("custom",),
    "skip_chat_template": ("custom", "sharegpt"),
    "dataset_path": ("sharegpt", "custom", "timed_trace"),
    "disable_shuffle": ("sharegpt", "custom", "timed_trace"),
    "input_len": ("random",),
    "per_turn_input_len": ("random",),
    "multi_turn_num_turns": ("random",),
    "multi_turn": ("random", "sharegpt"),
    "timed_trace_": ("timed_trace",),
    "self_timed": ("timed_trace",),
}


def _reject(name: str, problem: str) -> NoReturn:
    raise SetupError(f"--{name.replace('_', '-')} {problem}")


def _require_at_least(config: object, minimum: int, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not value >= minimum:  # written this way, it also rejects NaN
            _reject(name, f"must be at least {minimum}, not {value}")


def _require_positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if not value > 0:
            _reject(name, f"must be positive, not {value}")


def _require_finite(config: object, name: str) -> None:
    value = getattr(config, name)
    if not 0 <= value < math.inf:
        _reject(name, f"must be a finite number from 0, not {value}")


def _changed_flags(config: Any) -> list[str]:
    return [field.name for field in fields(config) if getattr(config, field.name) != field.default]


def require_flags_of_dataset(config: object, dataset: Dataset) -> None:
    for name in _changed_flags(config):
        for prefix, datasets in _DATASETS_BY_FLAG_PREFIX.items():
            if name.startswith(prefix) and dataset not in datasets:
                _reject(name, f"is for --dataset-name {' or '.join(datasets)}")


def _parse_pairs(name: str, items: list[str] | None, separator: str) -> dict[str, str]:
    pairs = {}
    for item in items or []:
        key, found, value = item.partition(separator)
        if not found or not key.strip():
            _reject(name, f"takes NAME{separator}VALUE, not {key!r}")
        pairs[key.strip()] = value.strip()
    return pairs


def _parse_number(name: str, text: str, maximum: float = math.inf) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= maximum:
            return float(text)
    bounds = "from 0" if math.isinf(maximum) else f"from 0 to {maximum:g}"
    _reject(name, f"needs a number {bounds}, not {text!r}")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    backend: Annotated[
        Literal["vllm", "openai", "openai-chat"],
        "vllm and openai use the completions API, and openai-chat uses chat completions.",
    ] = "openai"
    host: Annotated[str, "The server's address."] = "127.0.0.1"
    port: Annotated[int, "The server's port."] = 10001
    base_url: Annotated[str | None, "A URL such as https://example.com, instead of --host and --port."] = None
    endpoint: Annotated[str | None, "The route. Default: /v1/completions, or /v1/chat/completions."] = None
    model: Annotated[str | None, "The model to ask for. Default: the first that the server lists."] = None
    served_model_name: Annotated[str | None, "The model's name in requests, if not --model."] = None
    api_key: Annotated[str | None, "Bearer token. Default: $P2PKV_API_KEY, or $OPENAI_API_KEY."] = None
    header: Annotated[list[str] | None, "HTTP headers for each request, as NAME=VALUE ..."] = None
    request_id_prefix: Annotated[str | None, "Send X-Request-Id, as this prefix and a counter."] = None
    insecure: Annotated[bool, "Do not check the server's TLS certificate."] = False
    ready_check_timeout_sec: Annotated[float, "Seconds to wait for a server that is starting."] = 0
    stall_timeout: Annotated[float, "A request fails after this many seconds without data."] = 600

    @property
    def headers(self) -> dict[str, str]:
        return _parse_pairs("header", self.header, "=")

    def __post_init__(self) -> None:
        _require_at_least(self, 0, "ready_check_timeout_sec")
        _require_positive(self, "stall_timeout")
        if self.base_url and (self.host, self.port) != (ServerConfig.host, ServerConfig.port):
            _reject("base_url", "takes the place of --host and --port; give one or the other")
        if self.base_url and not self.base_url.startswith(("http://", "https://")):
            _reject("base_url", f"must begin with http:// or https://, unlike {self.base_url!r}")


@dataclass(frozen=True, kw_only=True)
class PromptsConfig:
    dataset_name: Annotated[Dataset, "Where prompts come from. custom reads a JSONL file."] = "random"
    dataset_path: Annotated[Path | None, "The file to read, for sharegpt, custom and timed_trace."] = None
    tokenizer: Annotated[str | None, "The tokenizer's hub name or folder. Default: --model."] = None
    trust_remote_code: Annotated[bool, "Let the tokenizer's repository run its own code."] = False
    input_len: Annotated[int | None, "Short for --random-input-len."] = None
    output_len: Annotated[int | None, "Overrides the output length of any dataset."] = None
    random_input_len: Annotated[int, "Tokens in each prompt, not counting the shared prefix."] = 1024
    random_output_len: Annotated[int, "Tokens to generate."] = 128
    random_range_ratio: Annotated[float, "Vary the input and output lengths by up to this fraction."] = 0.0
    random_prefix_len: Annotated[int, "Tokens in a prefix that all prompts share."] = 0
    prefix_repetition_num_prefixes: Annotated[int, "Number of different shared prefixes."] = 10
    prefix_repetition_prefix_len: Annotated[int, "Tokens in each shared prefix."] = 256
    prefix_repetition_suffix_len: Annotated[int, "Tokens in each prompt after its prefix."] = 256
    prefix_repetition_output_len: Annotated[int, "Tokens to generate."] = 128
    sharegpt_output_len: Annotated[
        int | None, "Tokens to generate. Default: the length of the recorded answer."
    ] = None
    custom_output_len: Annotated[
        int | None, "Tokens to generate. Default: each record's output_tokens, or 256."
    ] = None
    skip_chat_template: Annotated[
        bool, "Do not apply the chat template to custom prompts, or to sharegpt's turns."
    ] = False
    disable_shuffle: Annotated[bool, "Send a file's prompts in their original order."] = False
    prompt_token_ids: Annotated[
        bool, "Send token ids instead of text. Traces and conversations on the completions API always do."
    ] = False
    max_model_len: Annotated[
        int | None,
        "Leave out requests whose prompt and output exceed this. "
        "Default: for traces and conversations, what the server lists.",
    ] = None

    @property
    def fixed_dataset_output_len(self) -> int | None:
        """The output length that a flag sets for all of a file's prompts, if any."""
        custom_output_len = None if self.custom_output_len == -1 else self.custom_output_len
        return self.output_len or self.sharegpt_output_len or custom_output_len

    def __post_init__(self) -> None:
        require_flags_of_dataset(self, self.dataset_name)
        if self.dataset_name in _DATASETS_BY_FLAG_PREFIX["dataset_path"] and not self.dataset_path:
            _reject("dataset_name", f"{self.dataset_name} needs --dataset-path")
        _require_at_least(self, 0, "random_prefix_len", "prefix_repetition_prefix_len")
        _require_at_least(self, 1, "input_len", "output_len", "random_input_len", "random_output_len")
        _require_at_least(self, 1, "sharegpt_output_len", "prefix_repetition_num_prefixes", "max_model_len")
        _require_at_least(self, 1, "prefix_repetition_suffix_len", "prefix_repetition_output_len")
        if self.custom_output_len != -1:  # in vLLM, -1 means each record's own length
            _require_at_least(self, 1, "custom_output_len")
        if not 0 <= self.random_range_ratio < 1:
            _reject("random_range_ratio", f"must be in [0, 1), not {self.random_range_ratio}")


@dataclass(frozen=True, kw_only=True)
class MultiTurnConfig:
    multi_turn: Annotated[
        bool, "Hold conversations. --num-prompts and --request-rate then count conversations."
    ] = False
    multi_turn_num_turns: Annotated[int, "Turns in each random conversation."] = 3
    multi_turn_min_turns: Annotated[
        int, "The fewest turns. 0 means --multi-turn-num-turns, or 2 for a file's conversations."
    ] = 0
    multi_turn_max_turns: Annotated[
        int, "The most turns. 0 means --multi-turn-num-turns, or all of a file's conversation."
    ] = 0
    multi_turn_concurrency: Annotated[
        int | None, "Most conversations at once. Default: --max-concurrency, or all."
    ] = None
    multi_turn_delay_ms: Annotated[float, "The pause between an answer and the next turn."] = 0
    per_turn_input_len: Annotated[
        int, "Tokens that each later turn adds. 0 means as many as the first, --random-input-len."
    ] = 0

    @property
    def random_turn_range(self) -> tuple[int, int]:
        """The fewest and the most turns of a random conversation. A bound that is given always holds."""
        usual = self.multi_turn_num_turns
        fewest = self.multi_turn_min_turns or min(usual, self.multi_turn_max_turns or usual)
        most = self.multi_turn_max_turns or max(usual, fewest)
        return fewest, most

    @property
    def min_recorded_turns(self) -> int:
        return self.multi_turn_min_turns or min(2, self.multi_turn_max_turns or 2)

    def __post_init__(self) -> None:
        for name in _changed_flags(self):
            if not self.multi_turn:
                _reject(name, "is for --multi-turn")
        _require_at_least(self, 1, "multi_turn_num_turns", "multi_turn_concurrency")
        _require_at_least(self, 0, "multi_turn_min_turns", "multi_turn_max_turns", "per_turn_input_len")
        _require_finite(self, "multi_turn_delay_ms")
        if 0 < self.multi_turn_max_turns < self.multi_turn_min_turns:
            _reject("multi_turn_max_turns", "must be at least --multi-turn-min-turns")


@dataclass(frozen=True, kw_only=True)
class TraceConfig:
    timed_trace_chunk_hash_size: Annotated[int, "Tokens that a hash id stands for. Mooncake's is 512."] = 16
    timed_trace_sec_multiplier: Annotated[
        float, "Turns the trace's times into seconds. Mooncake's is 0.001, and half of that is twice as fast."
    ] = 1
    timed_trace_label_timestamp: Annotated[str, "The field with a request's time."] = "timestamp"
    timed_trace_label_input_length: Annotated[
        str, "The field with the prompt's length. The default also finds Azure's ContextTokens."
    ] = "input_length"
    timed_trace_label_output_length: Annotated[
        str, "The field with the output's length. The default also finds Azure's GeneratedTokens."
    ] = "output_length"
    timed_trace_label_hash_ids: Annotated[str, "The field with the ids of the prompt's chunks."] = "hash_ids"
    self_timed: Annotated[
        bool | None, "Send requests at the trace's times, and not at --request-rate. Default: on for a trace."
    ] = None

    def __post_init__(self) -> None:
        _require_at_least(self, 1, "timed_trace_chunk_hash_size")
        _require_finite(self, "timed_trace_sec_multiplier")


@dataclass(frozen=True, kw_only=True)
class RequestConfig:
    ignore_eos: Annotated[
        bool | None, "Generate the full output length, even past EOS. Default: on for random and timed_trace."
    ] = None
    temperature: Annotated[
        float | None, "Sampling temperature. Any sampling flag that is not set is left to the server."
    ] = None
    top_p: Annotated[float | None, "Sample from the likeliest tokens, up to this total probability."] = None
    top_k: Annotated[int | None, "Sample from this many of the likeliest tokens."] = None
    min_p: Annotated[float | None, "Drop tokens below this fraction of the top token's probability."] = None
    frequency_penalty: Annotated[float | None, "As in OpenAI's API."] = None
    presence_penalty: Annotated[float | None, "As in OpenAI's API."] = None
    repetition_penalty: Annotated[float | None, "As in vLLM's API."] = None
    logprobs: Annotated[int | None, "Ask for this many top log-probs for each token."] = None
    extra_body: Annotated[str | None, "A JSON object of further fields for each request."] = None

    @property
    def body(self) -> dict[str, Any]:
        try:
            extra = json.loads(self.extra_body or "{}")
        except (ValueError, RecursionError) as error:
            _reject("extra_body", f"is not JSON: {error}")
        if not isinstance(extra, dict):
            _reject("extra_body", "must be a JSON object")
        sampling = {name: getattr(self, name) for name in SAMPLING_FIELDS if getattr(self, name) is not None}
        return sampling | extra


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    num_prompts: Annotated[int, "Number of requests to send."] = 1000
    request_rate: Annotated[float, "Requests per second. inf sends them all at once."] = math.inf
    burstiness: Annotated[float, "1 gives Poisson arrivals. Higher is more even, and lower is burstier."] = (
        1.0
    )
    max_concurrency: Annotated[
        int | None, "Most requests in flight. The rest wait in the client, which TTFT does not count."
    ] = None
    num_warmups: Annotated[int, "Number of requests to send first and leave out of the results."] = 0
    seed: Annotated[int, "The same seed gives the same prompts and arrival times."] = 0
    goodput: Annotated[
        list[str] | None,
        "The limits that a good request meets: ttft:MS, tpot:MS, e2el:MS, or itl:MS for its longest gap.",
    ] = None
    canary: Annotated[bool, "Repeat a greedy request under load, and fail if its answer is garbled."] = False
    canary_tolerance: Annotated[float, "How far a canary's log-probs may be from the idle server's."] = 1.0
    sweep: Annotated[bool, "Search for the highest rate that meets --goodput, from --request-rate."] = False
    sweep_attainment: Annotated[float, "The fraction of requests that must be good for a rate to pass."] = 0.9
    sweep_points: Annotated[int, "The most rates that the sweep tries."] = 8

    @property
    def limits_ms(self) -> dict[str, float]:
        limits = _parse_pairs("goodput", self.goodput, ":")
        for name in limits.keys() - GOODPUT_LATENCIES:
            _reject("goodput", f"knows {', '.join(GOODPUT_LATENCIES)}, and not {name!r}")
        return {name: _parse_number("goodput", value) for name, value in limits.items()}

    def __post_init__(self) -> None:
        _require_at_least(self, 1, "num_prompts", "max_concurrency", "sweep_points")
        _require_at_least(self, 0, "num_warmups")
        _require_positive(self, "request_rate", "burstiness", "canary_tolerance")
        if not 0 < self.sweep_attainment <= 1:
            _reject("sweep_attainment", f"must be in (0, 1], not {self.sweep_attainment}")
        switches = {"canary_tolerance": "canary", "sweep_attainment": "sweep", "sweep_points": "sweep"}
        for name, switch in switches.items():
            if getattr(self, name) != getattr(LoadConfig, name) and not getattr(self, switch):
                _reject(name, f"is for --{switch}")
        limits = self.limits_ms  # parsing them also checks them
        if self.sweep and (not limits or math.isinf(self.request_rate)):
            _reject("sweep", "needs --goodput, and a finite --request-rate to start from")
        if self.sweep and self.max_concurrency:
            _reject("sweep", "cannot take --max-concurrency, which would hide an overload from the server")


@dataclass(frozen=True, kw_only=True)
class ResultConfig:
    percentile_metrics: Annotated[str, f"Latencies to report, out of {', '.join(LATENCIES)}."] = (
        "ttft,tpot,itl"
    )
    metric_percentiles: Annotated[str, "Percentiles to report, such as 90,95,99."] = "99"
    disable_tqdm: Annotated[bool, "Show no progress bar."] = False
    save_result: Annotated[bool, "Save the result as JSON. Each flag below implies this."] = False
    result_dir: Annotated[Path | None, "The folder to save the result in."] = None
    result_filename: Annotated[
        str | None, "The result's file name. Default: made of the label, rate, model and date."
    ] = None
    save_detailed: Annotated[bool, "Also save each request's times, text and error."] = False
    append_result: Annotated[bool, "If the file exists, add the result as a new line."] = False
    label: Annotated[str | None, "A name for the run. Default: the backend."] = None
    metadata: Annotated[list[str] | None, "Further keys for the result file, as NAME=VALUE ..."] = None

    @property
    def should_save(self) -> bool:
        describes_file = self.result_dir or self.result_filename or self.label or self.metadata
        return bool(self.save_result or self.save_detailed or self.append_result or describes_file)

    @property
    def latencies(self) -> list[str]:
        names = [name.strip() for name in self.percentile_metrics.split(",")]
        for name in set(names).difference(LATENCIES):
            _reject("percentile_metrics", f"knows {', '.join(LATENCIES)}, and not {name!r}")
        return names

    @property
    def percentiles(self) -> list[float]:
        return [_parse_number("metric_percentiles", text, 100) for text in self.metric_percentiles.split(",")]

    @property
    def metadata_fields(self) -> dict[str, str]:
        return _parse_pairs("metadata", self.metadata, "=")

    def __post_init__(self) -> None:
        # Parse these now, so that a mistake shows before the run and not after it.
        _ = self.latencies, self.percentiles, self.metadata_fields


@dataclass(frozen=True, kw_only=True)
class LoadTestConfig:
    """All the flags. It refuses those that do not go together."""

    server: ServerConfig
    prompts: PromptsConfig
    turns: MultiTurnConfig
    trace: TraceConfig
    request: RequestConfig
    load: LoadConfig
    result: ResultConfig

    @property
    def is_trace(self) -> bool:
        return self.prompts.dataset_name == "timed_trace"

    def __post_init__(self) -> None:
        dataset = self.prompts.dataset_name
        require_flags_of_dataset(self.turns, dataset)
        require_flags_of_dataset(self.trace, dataset)
        if self.server.backend == "openai-chat":
            if self.is_trace:
                _reject("dataset_name", "timed_trace sends token ids, so it needs --backend openai or vllm")
            if self.prompts.prompt_token_ids:
                _reject("prompt_token_ids", "needs --backend openai or vllm")
        if self.prompts.skip_chat_template and dataset == "sharegpt" and not self.turns.multi_turn:
            _reject("skip_chat_template", "is for --dataset-name custom, or sharegpt with --multi-turn")
        if self.turns.multi_turn and self.load.sweep:
            _reject("sweep", "cannot take --multi-turn")
        if self.is_trace and self.trace.self_timed is not False:
            for name in _changed_flags(self.load):
                if name in ("request_rate", "burstiness"):
                    _reject(name, "needs --no-self-timed; --timed-trace-sec-multiplier sets a trace's pace")
