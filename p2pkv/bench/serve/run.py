"""Runs one load test, or a sweep of them over request rates."""

import gc
import logging
import math
import random
from dataclasses import dataclass

from p2pkv.bench.saving import writing
from p2pkv.bench.serve import sweep
from p2pkv.bench.serve.canary import Canary
from p2pkv.bench.serve.client import Client, Json
from p2pkv.bench.serve.config import LoadConfig, PromptsConfig, RequestConfig, ResultConfig, ServerConfig
from p2pkv.bench.serve.load import LoadGenerator
from p2pkv.bench.serve.metrics import Metrics
from p2pkv.bench.serve.prompts import Prompt, PromptGenerator
from p2pkv.bench.serve.report import Report, json_number
from p2pkv.net.addresses import raise_descriptor_limit

log = logging.getLogger(__name__)

LATE_S = 0.1  # if a request is sent this long after it was due, the client may be the bottleneck


async def run(
    server_config: ServerConfig,
    prompts_config: PromptsConfig,
    request_config: RequestConfig,
    load_config: LoadConfig,
    result_config: ResultConfig,
) -> bool:
    """Return whether the server passed."""
    raise_descriptor_limit()
    async with Client(server_config) as client:
        request_fields = _request_fields(client, request_config, prompts_config)
        await client.wait_until_ready(request_fields)
        settings = {
            "endpoint_type": server_config.backend,
            "backend": server_config.backend,
            "model_id": client.model,
            "tokenizer_id": prompts_config.tokenizer or client.model,
            "request_rate": json_number(load_config.request_rate),
            "burstiness": json_number(load_config.burstiness),
            "max_concurrency": load_config.max_concurrency,
        }
        report = Report(result_config, settings, load_config.sweep)
        prompts = PromptGenerator(
            prompts_config, client.model, client.is_chat, random.Random(load_config.seed)
        )
        # These are drawn first, so that a seed gives the same prompts with or without warm-ups and a canary.
        first_batch = prompts.batch(load_config.num_prompts)
        canary = None
        if load_config.canary:
            canary = Canary(client, prompts.random_text, load_config.canary_tolerance)
        load = LoadGenerator(client, request_fields, load_config, canary, quiet=result_config.disable_tqdm)
        if load_config.num_warmups:
            await load.warm_up(prompts.batch(load_config.num_warmups))
        if canary:
            await canary.record_idle_answer()

        test = _LoadTest(load_config, prompts, load, report)
        metrics = await test.measure(first_batch, load_config.request_rate)
        if load_config.sweep:
            points = await test.sweep(metrics)
            return test.report_sweep(points, client.model)
        report.save(report.summary(metrics))
        return not _has_garbled_canary(metrics) and not _has_failed_request(metrics)


def _request_fields(client: Client, request_config: RequestConfig, prompts_config: PromptsConfig) -> Json:
    """The fields that every request of the load has, besides its prompt and its length."""
    ignore_eos = request_config.ignore_eos
    if ignore_eos is None:
        ignore_eos = prompts_config.dataset_name == "random"
    fields: Json = {}
    if ignore_eos:
        fields["ignore_eos"] = True
    if request_config.logprobs is not None:
        fields |= client.logprobs_fields(request_config.logprobs)
    return fields | request_config.body


def _has_garbled_canary(metrics: Metrics) -> bool:
    canaries = metrics.load.canaries
    return bool(canaries and canaries.garbled)


def _has_failed_request(metrics: Metrics) -> bool:
    canaries = metrics.load.canaries
    return bool(metrics.errors or (canaries and canaries.failed))


@dataclass(frozen=True)
class _LoadTest:
    config: LoadConfig
    prompts: PromptGenerator
    load: LoadGenerator
    report: Report

    async def measure(self, batch: list[Prompt], rate: float) -> Metrics:
        gc.freeze()  # a full collection over transformers' objects would count as the server's latency
        result = await self.load.run(batch, rate)
        metrics = Metrics(result, self.config.limits_ms, self.prompts.random_text.count_tokens)
        self.report.show(metrics, self.report.summary(metrics))
        late_s = max(reply.queued_s for reply in result.replies)
        if late_s > LATE_S and math.isfinite(rate) and not self.config.max_concurrency:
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
            points.append(await self.measure(self.prompts.batch(num_prompts), rate))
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
