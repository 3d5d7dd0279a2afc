"""The load tester's flags. They have the names and the meanings of vLLM's `benchmark_serving`."""

import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from p2pkv.protocol.errors import SetupError

Dataset = Literal["random", "prefix_repetition", "sharegpt", "custom"]

LATENCIES = "ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue"
GOODPUT_LATENCIES = "ttft", "tpot", "e2el"
SAMPLING = "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty".split()  # noqa: SIM905
# The beginnings of the flags that only some datasets have.
_OWNERS: dict[str, tuple[Dataset, ...]] = {
    "random_": ("random",),
    "prefix_repetition_": ("prefix_repetition",),
    "sharegpt_": ("sharegpt",),
    "custom_": ("custom",),
    "skip_chat_template": ("custom",),
    "dataset_path": ("sharegpt", "custom"),
    "disable_shuffle": ("sharegpt", "custom"),
    "input_len": ("random",),
}


def _refuse(name: str, problem: str) -> NoReturn:
    raise SetupError(f"--{name.replace('_', '-')} {problem}")


def _require(config: object, least: int, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None and not value >= least:
            _refuse(name, f"must be at least {least}, not {value}")


def _pairs(name: str, items: list[str] | None, separator: str) -> dict[str, str]:
    parts = [item.partition(separator) for item in items or []]
    for key, found, _ in parts:
        if not (key.strip() and found):
            _refuse(name, f"takes NAME{separator}VALUE, not {key!r}")
    return {key.strip(): value.strip() for key, _, value in parts}


def _number(name: str, text: str, most: float = math.inf) -> float:
    try:
        if 0 <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    _refuse(name, f"needs a number from 0{'' if math.isinf(most) else f' to {most:g}'}, not {text!r}")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    backend: Annotated[Literal["vllm", "openai", "openai-chat"], "The first two use completions."] = "openai"
    host: Annotated[str, "The server's address."] = "127.0.0.1"
    port: Annotated[int, "The server's port."] = 10001
    base_url: Annotated[str | None, "In place of --host and --port, such as https://example.com."] = None
    endpoint: Annotated[str | None, "Default: /v1/completions, or /v1/chat/completions."] = None
    model: Annotated[str | None, "Default: the first that the server lists."] = None
    served_model_name: Annotated[str | None, "The model's name in requests, if not --model."] = None
    api_key: Annotated[str | None, "Bearer token. Default: $P2PKV_API_KEY, or $OPENAI_API_KEY."] = None
    header: Annotated[list[str] | None, "NAME=VALUE ... to send with each request."] = None
    request_id_prefix: Annotated[str | None, "Send X-Request-Id: this and the request's number."] = None
    insecure: Annotated[bool, "Do not check the server's TLS certificate."] = False
    ready_check_timeout_sec: Annotated[float, "Seconds to wait for a server that is starting."] = 0
    stall_timeout: Annotated[float, "Seconds of silence after which a request has failed."] = 600

    @property
    def headers(self) -> dict[str, str]:
        return _pairs("header", self.header, "=")

    def __post_init__(self) -> None:
        _require(self, 0, "ready_check_timeout_sec")
        if not self.stall_timeout > 0:
            _refuse("stall_timeout", f"must be positive, not {self.stall_timeout}")
        if self.base_url and (self.host, self.port) != (ServerConfig.host, ServerConfig.port):
            _refuse("base_url", "takes the place of --host and --port; give one or the other")
        if self.base_url and not self.base_url.startswith(("http://", "https://")):
            _refuse("base_url", f"must begin with http:// or https://, unlike {self.base_url!r}")


@dataclass(frozen=True, kw_only=True)
class PromptsConfig:
    dataset_name: Annotated[Dataset, "custom is a JSONL file of prompts."] = "random"
    dataset_path: Annotated[Path | None, "The file of sharegpt or custom."] = None
    tokenizer: Annotated[str | None, "Hub name or folder. Default: --model."] = None
    trust_remote_code: Annotated[bool, "Let the tokenizer's repository run its own code."] = False
    input_len: Annotated[int | None, "Short for --random-input-len."] = None
    output_len: Annotated[int | None, "Overrides the output length of any dataset."] = None
    random_input_len: Annotated[int, "Tokens in a prompt, after the prefix."] = 1024
    random_output_len: Annotated[int, "Tokens to generate."] = 128
    random_range_ratio: Annotated[float, "Both lengths vary by up to this share."] = 0.0
    random_prefix_len: Annotated[int, "Tokens that all prompts begin with."] = 0
    prefix_repetition_num_prefixes: Annotated[int, "Prefixes that the prompts share."] = 10
    prefix_repetition_prefix_len: Annotated[int, "Tokens in each."] = 256
    prefix_repetition_suffix_len: Annotated[int, "Tokens of a prompt's own."] = 256
    prefix_repetition_output_len: Annotated[int, "Tokens to generate."] = 128
    sharegpt_output_len: Annotated[int | None, "Default: the length of the recorded answer."] = None
    custom_output_len: Annotated[int | None, "Default: each record's output_tokens, or 256."] = None
    skip_chat_template: Annotated[bool, "Send custom prompts to a completions route as they are."] = False
    disable_shuffle: Annotated[bool, "Take a file's prompts in order."] = False

    def __post_init__(self) -> None:
        for field in fields(self):
            owners = next((each for start, each in _OWNERS.items() if field.name.startswith(start)), None)
            if owners and self.dataset_name not in owners and getattr(self, field.name) != field.default:
                _refuse(field.name, f"is for --dataset-name {' or '.join(owners)}")
        if self.dataset_name in _OWNERS["dataset_path"] and not self.dataset_path:
            _refuse("dataset_name", f"{self.dataset_name} needs --dataset-path")
        _require(self, 0, "random_prefix_len", "prefix_repetition_prefix_len")
        _require(self, 1, "input_len", "output_len", "random_input_len", "random_output_len")
        _require(self, 1, "sharegpt_output_len", "prefix_repetition_num_prefixes")
        _require(self, 1, "prefix_repetition_suffix_len", "prefix_repetition_output_len")
        if self.custom_output_len != -1:  # vLLM's word for the default
            _require(self, 1, "custom_output_len")
        if not 0 <= self.random_range_ratio < 1:
            _refuse("random_range_ratio", f"must be in [0, 1), not {self.random_range_ratio}")


@dataclass(frozen=True, kw_only=True)
class RequestConfig:
    ignore_eos: Annotated[bool | None, "Generate to the full length. Default: for random prompts."] = None
    temperature: Annotated[float | None, "This and the next six default to the server's."] = None
    top_p: Annotated[float | None, "Keep the likeliest tokens up to this share."] = None
    top_k: Annotated[int | None, "Keep this many tokens."] = None
    min_p: Annotated[float | None, "Drop tokens below this share of the best one's chance."] = None
    frequency_penalty: Annotated[float | None, "As in OpenAI's API."] = None
    presence_penalty: Annotated[float | None, "As in OpenAI's API."] = None
    repetition_penalty: Annotated[float | None, "As in vLLM's API."] = None
    logprobs: Annotated[int | None, "Ask for this many alternatives to each token."] = None
    extra_body: Annotated[str | None, "A JSON object of further fields for each request."] = None

    @property
    def body(self) -> dict[str, Any]:
        try:
            extra = json.loads(self.extra_body or "{}")
        except (ValueError, RecursionError) as error:
            _refuse("extra_body", f"is not JSON: {error}")
        if not isinstance(extra, dict):
            _refuse("extra_body", "must be a JSON object")
        return {name: value for name in SAMPLING if (value := getattr(self, name)) is not None} | extra


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    num_prompts: Annotated[int, "Requests to send."] = 1000
    request_rate: Annotated[float, "Requests a second. inf sends all at once."] = math.inf
    burstiness: Annotated[float, "1 is a Poisson process; more is more even, and less is burstier."] = 1.0
    max_concurrency: Annotated[int | None, "Most requests in flight. The rest wait here, untimed."] = None
    num_warmups: Annotated[int, "Requests to send first, and not count."] = 0
    seed: Annotated[int, "Fixes the prompts and their arrival times."] = 0
    goodput: Annotated[list[str] | None, "ttft:MS tpot:MS e2el:MS, or some of them: a good request."] = None
    canary: Annotated[bool, "Repeat a greedy prompt under the load, and fail if it is garbled."] = False
    canary_tolerance: Annotated[float, "How far its log-probs may stray from an idle server's."] = 1.0
    sweep: Annotated[bool, "From --request-rate, search for the highest that meets --goodput."] = False
    sweep_attainment: Annotated[float, "The share of requests that must be good."] = 0.9
    sweep_points: Annotated[int, "Most rates to try."] = 8

    @property
    def limits_ms(self) -> dict[str, float]:
        limits = _pairs("goodput", self.goodput, ":")
        for name in limits.keys() - GOODPUT_LATENCIES:
            _refuse("goodput", f"knows {', '.join(GOODPUT_LATENCIES)}, and not {name!r}")
        return {name: _number("goodput", value) for name, value in limits.items()}

    def __post_init__(self) -> None:
        _require(self, 1, "num_prompts", "max_concurrency", "sweep_points")
        _require(self, 0, "num_warmups")
        for name in "request_rate", "burstiness", "canary_tolerance":
            if not getattr(self, name) > 0:
                _refuse(name, f"must be positive, not {getattr(self, name)}")
        if not 0 < self.sweep_attainment <= 1:
            _refuse("sweep_attainment", f"must be in (0, 1], not {self.sweep_attainment}")
        for name in "canary_tolerance", "sweep_attainment", "sweep_points":
            if getattr(self, name) != getattr(LoadConfig, name) and not getattr(self, name.split("_")[0]):
                _refuse(name, f"is for --{name.split('_')[0]}")
        limits = self.limits_ms
        if self.sweep and (not limits or math.isinf(self.request_rate)):
            _refuse("sweep", "needs --goodput, and a finite --request-rate to start from")
        if self.sweep and self.max_concurrency:
            _refuse("sweep", "cannot take --max-concurrency, which would hide an overload from the server")


@dataclass(frozen=True, kw_only=True)
class ResultConfig:
    percentile_metrics: Annotated[str, f"Some of {', '.join(LATENCIES)}."] = "ttft,tpot,itl"
    metric_percentiles: Annotated[str, "Percentiles to give, such as 90,95,99."] = "99"
    disable_tqdm: Annotated[bool, "Show no progress bar."] = False
    save_result: Annotated[bool, "Save the result as JSON. Each flag below implies this."] = False
    result_dir: Annotated[Path | None, "The folder to save in."] = None
    result_filename: Annotated[str | None, "Default: made of the label, rate, model and date."] = None
    save_detailed: Annotated[bool, "Add each request's times, text and error."] = False
    append_result: Annotated[bool, "Add a line to the file, if it is there."] = False
    label: Annotated[str | None, "A name for the run. Default: the backend."] = None
    metadata: Annotated[list[str] | None, "NAME=VALUE ... to put in the file."] = None

    @property
    def saves(self) -> bool:
        named = self.result_dir or self.result_filename or self.label or self.metadata
        return bool(self.save_result or self.save_detailed or self.append_result or named)

    @property
    def latencies(self) -> list[str]:
        names = [name.strip() for name in self.percentile_metrics.split(",")]
        for name in set(names).difference(LATENCIES):
            _refuse("percentile_metrics", f"knows {', '.join(LATENCIES)}, and not {name!r}")
        return names

    @property
    def percentiles(self) -> list[float]:
        return [_number("metric_percentiles", each, 100) for each in self.metric_percentiles.split(",")]

    @property
    def notes(self) -> dict[str, str]:
        return _pairs("metadata", self.metadata, "=")

    def __post_init__(self) -> None:
        _ = self.latencies, self.percentiles, self.notes  # a mistake must show before the run, not after
