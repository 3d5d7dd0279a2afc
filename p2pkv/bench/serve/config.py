"""The load tester's flags. They have the names and the meanings of vLLM's `benchmark_serving`."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from p2pkv.protocol.errors import SetupError

Dataset = Literal["random", "prefix_repetition", "sharegpt", "custom"]

LATENCIES = "ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue"
GOODPUT_LATENCIES = "ttft", "tpot", "e2el"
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
    "skip_chat_template": ("custom",),
    "dataset_path": ("sharegpt", "custom"),
    "disable_shuffle": ("sharegpt", "custom"),
    "input_len": ("random",),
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
    dataset_path: Annotated[Path | None, "The file to read, for sharegpt and custom."] = None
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
    skip_chat_template: Annotated[bool, "Do not apply the chat template to custom prompts."] = False
    disable_shuffle: Annotated[bool, "Send a file's prompts in their original order."] = False

    @property
    def fixed_dataset_output_len(self) -> int | None:
        """The output length that a flag sets for all of a file's prompts, if any."""
        custom_output_len = None if self.custom_output_len == -1 else self.custom_output_len
        return self.output_len or self.sharegpt_output_len or custom_output_len

    def __post_init__(self) -> None:
        changed_flags = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        for name in changed_flags:
            for prefix, datasets in _DATASETS_BY_FLAG_PREFIX.items():
                if name.startswith(prefix) and self.dataset_name not in datasets:
                    _reject(name, f"is for --dataset-name {' or '.join(datasets)}")
        if self.dataset_name in _DATASETS_BY_FLAG_PREFIX["dataset_path"] and not self.dataset_path:
            _reject("dataset_name", f"{self.dataset_name} needs --dataset-path")
        _require_at_least(self, 0, "random_prefix_len", "prefix_repetition_prefix_len")
        _require_at_least(self, 1, "input_len", "output_len", "random_input_len", "random_output_len")
        _require_at_least(self, 1, "sharegpt_output_len", "prefix_repetition_num_prefixes")
        _require_at_least(self, 1, "prefix_repetition_suffix_len", "prefix_repetition_output_len")
        if self.custom_output_len != -1:  # in vLLM, -1 means each record's own length
            _require_at_least(self, 1, "custom_output_len")
        if not 0 <= self.random_range_ratio < 1:
            _reject("random_range_ratio", f"must be in [0, 1), not {self.random_range_ratio}")


@dataclass(frozen=True, kw_only=True)
class RequestConfig:
    ignore_eos: Annotated[
        bool | None, "Generate the full output length, even past EOS. Default: on for the random dataset."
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
        list[str] | None, "The latency limits that a good request meets: any of ttft:MS tpot:MS e2el:MS."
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
