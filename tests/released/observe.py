"""Looks at p2pkv as a user's program would, and describes each name that it finds by a list of traits.

A trait is a fact that a program can rely on, such as a flag's type or a key in a reply. A compatible change
therefore only adds names and traits, and never removes one.

`python -m tests.released.observe FILE` records a new release's surface.
"""

import inspect
import json
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import NoneType
from typing import Annotated, Literal, get_args, get_origin

import httpx
import msgspec
import torch
import typer
import yaml
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import p2pkv.transfer
from p2pkv.cli.main import app
from p2pkv.integrations.vllm.settings import Options
from tests.support import checkpoints, forks
from tests.support.cluster import Cluster

# These labels have a fixed set of values. Queries name the values, so the values are traits too.
ENUMERATED_LABELS = {"outcome", "stage", "status", "role"}
# These are undocumented, and a caller cannot use them, because they take or return internal protocol types.
INTERNAL_METHODS = {"Span.blocks_of", "Span.ends_with", "Span.runs_of", "Span.segment"}
CHAT = {"messages": [{"role": "user", "content": "hi"}]}


# Commands.


def commands():
    return dict(_describe_command("p2pkv", typer.main.get_command(app)))


def _describe_command(name, command):
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _describe_command(f"{name} {word}", subcommand)
    if hasattr(command, "commands"):
        return
    annotations = inspect.get_annotations(command.callback)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    flags = [each for each in command.params if each.param_type_name == "option"]
    required_flags = "".join(f" {flag.opts[0]}" for flag in flags if flag.required)
    fewest = sum(argument.required for argument in arguments)
    yield (
        name,
        [f"runs with {count} arguments{required_flags}" for count in range(fewest, len(arguments) + 1)],
    )
    for position, argument in enumerate(arguments, 1):
        yield f"{name} argument {position}", _parameter_traits(argument, annotations[argument.name])
    for flag in flags:
        for spelling in flag.opts:
            yield f"{name} {spelling}", _parameter_traits(flag, annotations[flag.name])
        for spelling in flag.secondary_opts:
            yield f"{name} {spelling}", ["bool"]


def _parameter_traits(parameter, annotation):
    traits = _accepted_values(annotation)
    if parameter.multiple:
        traits.append("repeatable")
    if parameter.envvar:
        traits += _as_list(parameter.envvar)
    if parameter.default is not None:
        for value in _as_list(parameter.default):
            traits.append(f"default {_shown(value)}")
    return traits


def _accepted_values(annotation):
    """The choices or the types of one value. Whether it is optional or one of a list makes no difference."""
    if get_origin(annotation) is Annotated:
        return _accepted_values(get_args(annotation)[0])
    if get_origin(annotation) is Literal:
        return [f"choice {choice}" for choice in get_args(annotation)]
    if members := get_args(annotation):
        return [trait for member in members for trait in _accepted_values(member)]
    if annotation is float:
        return ["int", "float"]
    return [] if annotation is NoneType else [annotation.__name__]


def _as_list(value):
    return list(value) if isinstance(value, list | tuple) else [value]


def _shown(value):
    return f"{value:g}" if isinstance(value, float) else str(value)


# Running daemons.


@contextmanager
def fleet(model):
    """A prefill and a decode worker that have served a request, so that every metric has its series."""
    with Cluster(model) as cluster:
        cluster.start()
        cluster.complete([5, 6], max_tokens=3, ignore_eos=True)
        cluster.idle()
        yield cluster


def routes(cluster):
    """Each route's status, and the keys of its reply."""
    found = {}
    for path in "/health", "/ready", "/v1/models", "/metrics":
        found[f"GET {path}"] = _reply_traits(cluster.http.get(path))
        if path != "/v1/models":
            address = cluster.status("decode")[0]["metrics_address"]
            found[f"GET {path} on a worker"] = _reply_traits(httpx.get(f"http://{address}{path}"))
    options = {"max_tokens": 3, "ignore_eos": True, "return_token_ids": True, "temperature": 0}
    bodies = {
        "/v1/completions": {"prompt": "hi", "logprobs": 0} | options,
        "/v1/chat/completions": CHAT | {"logprobs": True, "top_logprobs": 1} | options,
    }
    for path, body in bodies.items():
        response = cluster.http.post(path, json=body)
        found[f"POST {path}"] = _reply_traits(response)
        *events, last = cluster.events(body | {"stream_options": {"include_usage": True}}, path)
        found[f"POST {path}, streamed"] = [*sorted({key for event in events for key in _keys(event)}), last]
    beams = {"prompt": "hi", "max_tokens": 3, "use_beam_search": True, "n": 2}
    found["POST /v1/completions, with beams"] = _reply_traits(
        cluster.http.post("/v1/completions", json=beams)
    )
    found["POST /v1/completions, refused"] = _reply_traits(cluster.http.post("/v1/completions", json={}))
    found["POST /tokenize"] = _reply_traits(cluster.http.post("/tokenize", json={"prompt": "hi"}))
    return found


def status_keys(cluster):
    exit_status, printed = cluster.operate("status", "--json")
    assert exit_status == 0, printed
    return {
        "GET /status": _reply_traits(cluster.http.get("/status")),
        "p2pkv status --json": sorted(set(_keys(json.loads(printed)))),
    }


def _reply_traits(response):
    traits = [f"status {response.status_code}"]
    if "x-request-id" in response.headers:
        traits.append("header x-request-id")
    if response.headers["content-type"] == "application/json":
        traits += sorted(set(_keys(response.json())))
    return traits


def _keys(value, path=""):
    """The path to each key of a JSON value, such as `choices[].text`."""
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith("logprobs.top_logprobs[]"):  # its keys are tokens
        for key, item in value.items():
            inner = f"{path}.{key}" if path else key
            yield inner
            yield from _keys(item, inner)


def proxy_metrics(cluster):
    return _metric_traits(cluster.http.get("/metrics").text)


def worker_metrics(cluster):
    pages = [httpx.get(f"http://{worker['metrics_address']}/metrics").text for worker in cluster.status()]
    return _metric_traits(*pages)


def _metric_traits(*pages):
    found = defaultdict(set)
    families = [family for page in pages for family in text_string_to_metric_families(page)]
    for family in families:
        for sample in family.samples:
            if sample.name.endswith("_created"):
                continue
            found[sample.name].add(family.type)
            for label, value in sample.labels.items():
                found[sample.name].add(f"{label}={value}" if label in ENUMERATED_LABELS else f"label {label}")
    return {name: sorted(traits) for name, traits in sorted(found.items())}


# The vLLM connector.


def connector():
    found = {}
    for field in msgspec.structs.fields(Options):
        traits = _accepted_values(field.type)
        if not field.required:
            traits.append(f"default {_shown(field.default)}")
        found[f"kv_connector_extra_config.{field.encode_name}"] = traits
    with ProcessPoolExecutor(1, forks.context) as process:
        return found | process.submit(_load_connector).result()


class _EmptyVllm:
    """An importer for which every `vllm` module exists, and every name in one is a nearly empty class."""

    def __init__(self, registry):
        self._members = {
            "__init__": lambda *_: None,
            "_counter_cls": staticmethod(partial(Counter, registry=registry)),
            "P2P": None,  # of the enum CacheHitSource
        }

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "vllm" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = self._make_class

    def _make_class(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), self._members)


def _load_connector():
    """Finds the class as vLLM does, and asks for its metrics. tests/vllm runs it in the real vLLM."""
    registry = CollectorRegistry()
    sys.meta_path.insert(0, _EmptyVllm(registry))
    loaded = import_module("p2pkv.integrations.vllm").P2pkvConnector
    loaded.build_prom_metrics(None, {}, ["engine"], {0: ["0"]})
    bases = [f"extends {base.__name__}" for base in loaded.__mro__[1:-1]]
    metrics = _metric_traits(generate_latest(registry).decode())
    return {"p2pkv.integrations.vllm.P2pkvConnector": bases} | metrics


# The transfer library.


def transfer_library():
    found = {}
    with p2pkv.transfer.TransferEngine("a") as engine, p2pkv.transfer.TransferEngine("b") as peer:
        engine.add_peer("b", peer.address)
        peer.add_peer("a", engine.address)
        pool = engine.register(torch.zeros(1, 1, 8, 4))
        span = p2pkv.transfer.Span(pool, [0], 0, 8)
        outgoing = engine.send("b", "key", [span])
        target = p2pkv.transfer.Span(peer.register(torch.ones(1, 1, 8, 4)), [0], 0, 8)
        incoming = peer.receive("a", "key", [target])
        incoming.wait(60)
        outgoing.wait(60)
        for instance in engine, pool, span, outgoing, incoming:
            found[f"attributes of {type(instance).__name__}"] = _attributes(instance)
        found["attributes of TransferEngine.stats()"] = _attributes(engine.stats())
        found["attributes of TransferEngine.links()[0]"] = _attributes(engine.links()[0])
    for name in p2pkv.transfer.__all__:
        exported = getattr(p2pkv.transfer, name)
        if issubclass(exported, BaseException):
            found[name] = [f"extends {base.__name__}" for base in exported.__mro__[1:-1]]
            continue
        # Only an engine makes handles, so their constructors are no part of the surface.
        found[name] = [] if name in ("Incoming", "Outgoing") else signature_traits(exported)
        for method, function in inspect.getmembers(exported, inspect.isroutine):
            is_public = not method.startswith("_") or method in ("__enter__", "__exit__")
            if is_public and f"{name}.{method}" not in INTERNAL_METHODS:
                found[f"{name}.{method}"] = signature_traits(function)
    return found


def _attributes(instance):
    public = [name for name in dir(instance) if not name.startswith("_")]
    return [name for name in public if not inspect.isroutine(getattr(instance, name))]


def signature_traits(function):
    """Each list of positional arguments that is enough for a call, and each keyword with its default."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    positional = [
        each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    keywords = [each for each in parameters if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)]
    fewest = sum(each.default is each.empty for each in positional)
    needed = [f"{each.name}=" for each in keywords if each.default is each.empty and each not in positional]
    traits = []
    for count in range(fewest, len(positional) + 1):
        names = [each.name for each in positional[:count]]
        traits.append(f"({' '.join(names + needed)})")
    for each in keywords:
        traits.append(f"{each.name}=")
        if each.default is not each.empty:
            traits.append(f"{each.name}={_shown(each.default)}")
    return traits


HEADER = """\
# What the last release promised: each name, with the traits that programs may rely on.
# Recorded from the release by observe.py. Nothing may be taken out of this file.
"""
WITHOUT_DAEMONS = [commands, connector, transfer_library]
WITH_DAEMONS = [routes, status_keys, proxy_metrics, worker_metrics]


def main():
    surface = {observe.__name__: observe() for observe in WITHOUT_DAEMONS}
    with tempfile.TemporaryDirectory() as folder, fleet(checkpoints.make("llama", Path(folder))) as cluster:
        surface |= {observe.__name__: observe(cluster) for observe in WITH_DAEMONS}
    recorded = yaml.safe_dump(surface, default_flow_style=None, sort_keys=False, width=100)
    Path(sys.argv[1]).write_text(HEADER + recorded)


if __name__ == "__main__":
    main()
