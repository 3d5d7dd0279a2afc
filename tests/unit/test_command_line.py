"""A `vllm serve` command line and its `--config` file, read by the real commands without starting them."""

import codecs
import json
import os
import shlex

import pytest
import typer

from p2pkv.cli import process
from p2pkv.cli.flags import as_environment, build_config
from p2pkv.cli.main import app
from p2pkv.cli.vllm_flags import VLLM_FLAGS
from p2pkv.models import checkpoint
from p2pkv.protocol.errors import SetupError
from p2pkv.worker.config import WorkerConfig
from p2pkv.worker.loading import load_tokenizer
from p2pkv_proxy.app.config import ProxyConfig

COMMANDS = typer.main.get_command(app).commands
FILE = """\
model: from/file
port: 8000
tensor_parallel_size: 2
max-model-len: 32K
served-model-name: [größe, 1.10]
api-key: 0123
enable-prefix-caching: false
trust-remote-code: true
enforce-eager: false
revision:
allowed-origins:
  - https://example.com
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0}
"""


@pytest.fixture(autouse=True)
def no_flags_in_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("P2PKV_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def config_path(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(FILE, encoding="utf-8")
    return path


def context(line):
    name, *words = shlex.split(line)
    return COMMANDS[name].make_context(name, words)


def read(line, *names):
    flags = context(line).params
    values = [list(flags[name]) if isinstance(flags[name], tuple) else flags[name] for name in names]
    return values if len(values) > 1 else values[0]


def refusal(line):
    with pytest.raises(typer.TyperException) as caught:
        context(line)
    return caught.value.format_message()


def test_a_model_card_s_command_line_is_read():
    line = """serve Qwen/Qwen3-8B -tp 2 --dtype half --max_model_len=32k --trust-remote-code
        --enable-auto-tool-choice --tool-call-parser hermes --enable-reasoning --reasoning-parser deepseek_r1
        --served-model-name a_b c --api-key k1 k2 --rope-scaling '{"rope_type":"yarn","factor":4.0}'
        --enable-chunked-prefill -pp 1 --kv-cache-dtype auto --disable-log-requests"""
    assert read(line, "model", "tensor_parallel_size", "max_model_len") == ["Qwen/Qwen3-8B", 2, 32000]
    assert read(line, "served_model_name", "api_key") == [["a_b", "c"], ["k1", "k2"]]
    assert read(line, "dtype", "reasoning_parser") == ["half", "deepseek_r1"]
    assert json.loads(read(line, "hf_overrides")) == {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("--served-model-name a m", ["a"]),
        ("--served-model-name a m --served-model-name b c", ["a", "b", "c"]),
        ("--port 1 m --served-model-name=a b", ["a", "b"]),
        ("--served-model-name a b --model m", ["a", "b"]),
        ("--served-model-name --seed -- m", ["--seed"]),
    ],
)
def test_further_names_are_taken_only_once_the_model_is_known(words, names):
    assert read(f"proxy {words}", "model", "served_model_name") == ["m", names]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("32k", 32000),
        ("32K", 32768),
        ("25.6k", 25600),
        ("1M", 1048576),
        ("auto", None),
        ("-1", None),
    ],
)
def test_a_size_means_what_it_does_in_vllm(text, size, monkeypatch):
    assert read(f"decode m --max-model-len {text}", "max_model_len") == size
    monkeypatch.setenv("P2PKV_MAX_MODEL_LEN", text)
    assert read("decode m", "max_model_len") == size


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--seed 0", "lacks vLLM's --seed: each request"),
        ("-q awq", "'awq' is not one of 'fp8'"),
        ("--enable_sleep_mode", "lacks vLLM's --enable-sleep-mode"),
        ("--no-enable-chunked-prefill", "lacks vLLM's --no-enable-chunked-prefill"),
        ("--lora-modules a=b c=d", "lacks vLLM's --lora-modules"),
        ("--speculative-config.method mtp", "lacks vLLM's --speculative-config"),
        ("-O3", "lacks vLLM's --optimization-level"),
        ("-dp 2", "--prefill, --decode and --colocated"),
        ("--hf-overrides.rope_theta 1", "whole value"),
        ("--rope-scaling {} --hf-overrides {}", "its key rope_scaling"),
        ("--max-model-length 1", "did you mean --max-model-len?"),
        ("--max-model-len 1.5K", "'1.5K' is no whole number"),
        ("--model other", "given twice"),
        ("--port 1 2", "extra argument"),
        ("--port", "needs a value"),
        ("--insecure=false", "takes no value"),
        ("--config /no/such.yaml", "/no/such.yaml: No such file"),
    ],
)
def test_a_refusal_names_its_cause(words, cause):
    assert cause in refusal(f"serve m {words}")


def test_an_unknown_flag_gets_no_far_fetched_suggestion():
    assert refusal("serve m --secure-mode") == "`serve` has no flag --secure-mode"


def test_no_flag_of_ours_is_listed_as_lacking():
    for command in COMMANDS["serve"], COMMANDS["decode"]:
        assert VLLM_FLAGS.keys().isdisjoint(name for each in command.params for name in each.opts)


def test_a_flag_that_changes_nothing_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(process, "set_up_daemon", lambda *_: None)
    monkeypatch.setattr(COMMANDS["decode"], "callback", None)
    caplog.set_level("INFO", "p2pkv")
    COMMANDS["decode"].invoke(context("decode m --trust-remote-code"))
    assert "--trust-remote-code changes nothing" in caplog.text


@pytest.mark.parametrize(
    "saved",
    [FILE.encode(), codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(), FILE.encode("utf-16")],
    ids=["plain", "BOM and CRLF", "UTF-16"],
)
def test_a_config_file_sets_flags(config_path, saved):
    config_path.write_bytes(saved)
    line = f"serve --config {config_path}"
    assert read(line, "model", "port", "tensor_parallel_size", "max_model_len") == [
        "from/file",
        8000,
        2,
        32768,
    ]
    assert read(line, "served_model_name", "api_key") == [["größe", "1.10"], ["0123"]]
    assert read(line, "enable_prefix_caching", "revision") == [False, None]
    assert json.loads(read(line, "allowed_origins")) == ["https://example.com"]
    assert json.loads(read(line, "hf_overrides")) == {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}


def test_the_command_line_wins_over_the_file_and_the_file_over_variables(config_path, monkeypatch):
    monkeypatch.setenv("P2PKV_PORT", "9000")
    line = f"serve m -tp 4 --api-key key --enable-prefix-caching --config={config_path}"
    assert read(line, "model", "tensor_parallel_size", "api_key") == ["m", 4, ["key"]]
    assert read(line, "enable_prefix_caching", "port") == [True, 8000]


def test_serve_s_children_get_what_it_has_read(config_path, monkeypatch):
    flags = context(f"serve --config {config_path} --control-port 1").params
    config = build_config(ProxyConfig, flags | {"api_key": ["a b"], "served_model_name": ["c", "d"]})
    for name, value in as_environment(config).items():
        monkeypatch.setenv(name, value)
    assert build_config(ProxyConfig, context("proxy m").params) == config


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "must map flags' names"),
        (b"- port", "must map flags' names"),
        (b"port: [1", "is not valid YAML"),
        (b"host: \xe9", "is not valid YAML"),
        (b"port: 1\ncolour: red", "line 2: `serve` has no flag --colour"),
        (b"max-num-seqs: 1\nmax_num_seqs: 2", "line 2: max-num-seqs is set twice"),
        (b"hf-overrides:\n  a: 1\n  a: 2", "line 3: a is set twice"),
        (b"insecure: true\nno-insecure: true", "--insecure is set twice"),
        (b"hf-overrides: {a: 2024-01-01}", "cannot be written as JSON"),
        (b"port: [1, 2]", "port takes a single value"),
        (b"api-key: {a: b}", "a value or a list"),
        (b"insecure: maybe", "true or false"),
        (b"seed: 1", "line 1: p2pkv lacks vLLM's --seed"),
        (b"config: other.yaml", "belongs on the command line"),
    ],
)
def test_a_wrong_config_file_is_refused_with_its_cause(config_path, content, cause):
    config_path.write_bytes(content)
    assert cause in refusal(f"serve --config {config_path}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"allowed_origins": "*"}, "must be a JSON list"),
        ({"allowed_origins": '["https://example.com/"]'}, "would match no page"),
        ({"ssl_keyfile": "key.pem"}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_certfile": ""}, "--ssl-certfile is empty"),
        ({"ssl_certfile": "cert.pem", "ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ssl_certfile": "cert.pem", "ssl_cert_reqs": 3}, "0, 1 or 2"),
    ],
)
def test_a_flag_that_would_not_do_what_it_says_is_refused(flags, cause):
    with pytest.raises(SetupError, match=cause):
        ProxyConfig(**flags)


def test_every_download_goes_to_the_download_dir(tiny, tmp_path, monkeypatch):
    cache_dirs = []

    def download(_name, revision, cache_dir, allow_patterns):
        cache_dirs.append(cache_dir)
        return str(tiny)

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    checkpoint.locate("some/model", None, weights=True, download_dir=str(tmp_path))
    load_tokenizer("some/model", WorkerConfig(download_dir=str(tmp_path), tokenizer="some/tokenizer"))
    assert set(cache_dirs) == {tmp_path}
