"""One load test, or a sweep of them."""

import gc
import logging
import math
import random
from dataclasses import dataclass

from p2pkv.bench.saving import writing
from p2pkv.bench.serve import sweep
from p2pkv.bench.serve.canary import Canary, Tally
from p2pkv.bench.serve.config import LoadConfig, PromptsConfig, RequestConfig, ResultConfig, ServerConfig
from p2pkv.bench.serve.figures import Figures
from p2pkv.bench.serve.load import Load
from p2pkv.bench.serve.prompts import Prompt, Prompts
from p2pkv.bench.serve.report import Report, rate_entry
from p2pkv.bench.serve.server import Json, Server
from p2pkv.net.addresses import raise_descriptor_limit

log = logging.getLogger(__name__)

LATE_S = 0.1  # a request that leaves this long after it was due shows that the client is the bottleneck


async def run(
    target: ServerConfig,
    dataset: PromptsConfig,
    request: RequestConfig,
    config: LoadConfig,
    saving: ResultConfig,
) -> bool:
    """Whether the server passed."""
    raise_descriptor_limit()
    async with Server(target) as server:
        options = _options(server, request, dataset)
        await server.meet(options)
        head = {
            "endpoint_type": target.backend,
            "backend": target.backend,
            "model_id": server.model,
            "tokenizer_id": dataset.tokenizer or server.model,
            "request_rate": rate_entry(config.request_rate),
            "burstiness": rate_entry(config.burstiness),
            "max_concurrency": config.max_concurrency,
        }
        report = Report(saving, head, config.sweep)
        prompts = Prompts(dataset, server.model, server.chat, random.Random(config.seed))
        first = prompts.batch(config.num_prompts)  # before the others draw, so that the seed alone fixes it
        canary = Canary(server, prompts.words, config.canary_tolerance) if config.canary else None
        load = Load(server, options, config, canary, saving.disable_tqdm)
        if config.num_warmups:
            await load.warm_up(prompts.batch(config.num_warmups))
        if canary:
            await canary.learn()
        test = _Test(config, prompts, load, report)
        point = await test.point(first, config.request_rate)
        if config.sweep:
            return await test.sweep(point, server.model)
        report.save(report.summary(point))
        return _sound(point)


def _options(server: Server, request: RequestConfig, dataset: PromptsConfig) -> Json:
    ignore_eos = dataset.dataset_name == "random" if request.ignore_eos is None else request.ignore_eos
    logprobs = {} if request.logprobs is None else server.logprobs(request.logprobs)
    return ({"ignore_eos": True} if ignore_eos else {}) | logprobs | request.body


def _sound(point: Figures, overloaded: bool = False) -> bool:
    """An overloaded server may fail requests. None may garble one."""
    tally = point.run.canaries or Tally()
    return not tally.garbled and (overloaded or not (point.errors or tally.failed))


@dataclass(frozen=True)
class _Test:
    config: LoadConfig
    prompts: Prompts
    load: Load
    report: Report

    async def point(self, batch: list[Prompt], rate: float) -> Figures:
        gc.freeze()  # a full collection over transformers would count as the server's latency
        measured = await self.load.run(batch, rate)
        figures = Figures(measured, self.config.limits_ms, lambda text: len(self.prompts.words.encode(text)))
        self.report.show(figures, self.report.summary(figures))
        late_s = max(reply.queued_s for reply in measured.replies)
        if late_s > LATE_S and math.isfinite(rate) and not self.config.max_concurrency:
            log.warning("this client sent a request %.2f s late, so it may be the bottleneck", late_s)
        return figures

    async def sweep(self, first: Figures, model: str) -> bool:
        config, report, points = self.config, self.report, [first]
        while True:
            passed = {point.run.rate: point.attainment >= config.sweep_attainment for point in points}
            if (rate := sweep.next_rate(passed)) is None or len(points) == config.sweep_points:
                break
            shortfall = config.sweep_attainment - points[-1].attainment
            if not any(passed.values()) and sweep.is_hopeless(shortfall, points[-1].mean_in_flight):
                report.say("Too few requests overlap for a lower rate to help.")
                break
            # No point is shorter than the first: a queue needs time to show that it grows.
            count = math.ceil(config.num_prompts * max(1, rate / config.request_rate))
            points.append(await self.point(self.prompts.batch(count), rate))

        best = max((rate for rate, good in passed.items() if good), default=None)
        for point in sorted(points, key=lambda point: point.run.rate):
            report.say(f"{point.run.rate:8.3g} requests/s: {point.attainment:6.1%} good")
        found = (
            f"The highest rate is {best:.3g} requests/s" if best else "No rate that was tried is good enough"
        )
        report.say(found + ("; none failed, so the limit may be higher." if all(passed.values()) else "."))
        report.save({"best_request_rate": best, "points": [report.summary(point) for point in points]})
        with writing(picture := report.path.with_suffix(".png")):
            sweep.plot(points, config.limits_ms, best, model, picture)
        report.say(f"Saved {picture}")
        return best is not None and all(_sound(point, not passed[point.run.rate]) for point in points)
