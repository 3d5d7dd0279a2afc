"""Runs one load test, or a sweep of them over request rates."""

import gc
import logging
import math
import random
from dataclasses import dataclass

from p2pkv.bench.saving import writing
from p2pkv.bench.serve import sweep
from p2pkv.bench.serve.canary import Canary
from p2pkv.bench.serve.client import Client
from p2pkv.bench.serve.config import LoadConfig, LoadTestConfig
from p2pkv.bench.serve.load import Batch, LoadGenerator
from p2pkv.bench.serve.metrics import Metrics
from p2pkv.bench.serve.prompts import Json
from p2pkv.bench.serve.report import Report, json_number
from p2pkv.bench.serve.tokenizer import RandomText, Tokenizer
from p2pkv.bench.serve.workload import GeneratedWorkload, TraceWorkload, Workload
from p2pkv.net.addresses import raise_descriptor_limit
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

LATE_S = 0.1  # if a request is sent this long after it was due, the client may be the bottleneck


async def run(config: LoadTestConfig) -> bool:
    """Return whether the server passed."""
    raise_descriptor_limit()
    async with Client(config.server) as client:
        request_fields = _request_fields(client, config)
        first_reply = await client.wait_until_ready(request_fields)
        if _needs_answer_ids(client, config) and not first_reply.token_ids:
            raise SetupError(
                "--multi-turn on the completions API needs each answer's token ids, and the server ignores "
                "return_token_ids. Use --backend openai-chat."
            )
        max_model_len = config.prompts.max_model_len
        if max_model_len is None and (config.is_trace or config.turns.multi_turn):
            max_model_len = await client.max_model_len()
            if max_model_len is None:
                log.warning("the server lists no context length; --max-model-len leaves out longer requests")
        tokenizer_name = config.prompts.tokenizer or client.model
        settings = {
            "endpoint_type": config.server.backend,
            "backend": config.server.backend,
            "model_id": client.model,
            "tokenizer_id": tokenizer_name,
            "request_rate": json_number(config.load.request_rate),
            "burstiness": json_number(config.load.burstiness),
            "max_concurrency": config.load.max_concurrency,
            "max_model_len": max_model_len,
        }
        report = Report(config.result, settings, config.load.sweep, config.turns.multi_turn)
        tokenizer = Tokenizer(tokenizer_name, config.prompts.trust_remote_code)
        rng = random.Random(config.load.seed)
        workload: Workload
        if config.is_trace:
            workload = TraceWorkload(config.prompts, config.trace, tokenizer, max_model_len, rng)
        else:
            workload = GeneratedWorkload(
                config.prompts, config.turns, tokenizer, client.is_chat, max_model_len, rng
            )
        # These are drawn first, so that a seed gives the same prompts with or without warm-ups and a canary.
        first_batch = workload.batch(config.load.num_prompts)
        canary = None
        if config.load.canary:
            canary = Canary(client, RandomText(tokenizer, rng), config.load.canary_tolerance)
        load = LoadGenerator(
            client, request_fields, config.load, config.turns, canary, config.result.disable_tqdm
        )
        if config.load.num_warmups:
            await load.warm_up(workload.batch(config.load.num_warmups))
        if canary:
            await canary.record_idle_answer()

        is_limited = bool(config.load.max_concurrency or config.turns.multi_turn_concurrency)
        test = _LoadTest(config.load, is_limited, workload, tokenizer, load, report)
        metrics = await test.measure(first_batch, config.load.request_rate)
        if config.load.sweep:
            points = await test.sweep(metrics)
            return test.report_sweep(points, client.model)
        report.save(report.summary(metrics))
        return not _has_garbled_canary(metrics) and not _has_failed_request(metrics)


def _needs_answer_ids(client: Client, config: LoadTestConfig) -> bool:
    return config.turns.multi_turn and not client.is_chat


def _request_fields(client: Client, config: LoadTestConfig) -> Json:
    """The fields that every request of the load has, besides its prompt and its length."""
    ignore_eos = config.request.ignore_eos
    if ignore_eos is None:
        ignore_eos = config.prompts.dataset_name in ("random", "timed_trace")
    fields: Json = {}
    if ignore_eos:
        fields["ignore_eos"] = True
    if _needs_answer_ids(client, config):
        fields["return_token_ids"] = True
    if config.request.logprobs is not None:
        fields |= client.logprobs_fields(config.request.logprobs)
    return fields | config.request.body


def _has_garbled_canary(metrics: Metrics) -> bool:
    canaries = metrics.load.canaries
    return bool(canaries and canaries.garbled)


def _has_failed_request(metrics: Metrics) -> bool:
    canaries = metrics.load.canaries
    return bool(metrics.errors or (canaries and canaries.failed))


@dataclass(frozen=True)
class _LoadTest:
    config: LoadConfig
    has_concurrency_limit: bool
    workload: Workload
    tokenizer: Tokenizer
    load: LoadGenerator
    report: Report

    async def measure(self, batch: Batch, rate: float) -> Metrics:
        gc.freeze()  # a full collection over transformers' objects would count as the server's latency
        result = await self.load.run(batch, rate)
        possible_hit_rate = self.workload.possible_hit_rate(result.completed)
        metrics = Metrics(result, self.config.limits_ms, self.tokenizer.count_tokens, possible_hit_rate)
        self.report.show(metrics, self.report.summary(metrics))
        late_s = max(reply.queued_s for reply in result.replies)
        if late_s > LATE_S and math.isfinite(result.rate) and not self.has_concurrency_limit:
            log.warning("this client sent a request %.2f s late, so it may be the bottleneck", late_s)
        return metrics

    async def sweep(self, first: Metrics) -> list[Metrics]:
        """Search for the highest rate that passes. Return a point for each rate, in the order tried."""
        config = self.config
        points = [first]
        while len(points) < config.sweep_points:
            passed_by_rate = self._passed_by_rate(points)
            rate = sweep.next_rate(passed_by_rate)
            if rate is None:
                break
            latest = points[-1]
            shortfall = config.sweep_attainment - latest.attainment
            if not any(passed_by_rate.values()) and sweep.is_hopeless(shortfall, latest.mean_in_flight):
                self.report.print("Too few requests overlap for a lower rate to help.")
                break
            # Each point lasts at least as long as the first, because a growing queue needs time to show.
            num_prompts = math.ceil(config.num_prompts * max(1, rate / config.request_rate))
            points.append(await self.measure(self.workload.batch(num_prompts), rate))
        return points

    def report_sweep(self, points: list[Metrics], model: str) -> bool:
        """Print, save and plot the sweep. Return whether the server passed."""
        report = self.report
        passed_by_rate = self._passed_by_rate(points)
        best_rate = max((rate for rate, passed in passed_by_rate.items() if passed), default=None)
        for point in sorted(points, key=lambda point: point.load.rate):
            report.print(f"{point.load.rate:8.3g} requests/s: {point.attainment:6.1%} good")
        if best_rate is None:
            report.print("No rate that was tried is good enough.")
        elif all(passed_by_rate.values()):
            report.print(
                f"The highest rate is {best_rate:.3g} requests/s; none failed, so the limit may be higher."
            )
        else:
            report.print(f"The highest rate is {best_rate:.3g} requests/s.")
        report.save({"best_request_rate": best_rate, "points": [report.summary(point) for point in points]})
        plot_path = report.path.with_suffix(".png")
        with writing(plot_path):
            sweep.plot(points, self.config.limits_ms, best_rate, model, plot_path)
        report.print(f"Saved {plot_path}")

        if best_rate is None or any(_has_garbled_canary(point) for point in points):
            return False
        # A server may fail requests at a rate that overloads it, but not at a rate that passed.
        return not any(_has_failed_request(point) for point in points if passed_by_rate[point.load.rate])

    def _passed_by_rate(self, points: list[Metrics]) -> dict[float, bool]:
        return {point.load.rate: point.attainment >= self.config.sweep_attainment for point in points}
