import asyncio

import pytest
from tokenizers import Tokenizer, decoders, models

from p2pkv.protocol.requests import Output, Request
from p2pkv_proxy.api.bodies import CompletionBody
from p2pkv_proxy.api.replies import Reply
from p2pkv_proxy.app.answer import Answer
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.dispatch.collector import Collector, Delta
from p2pkv_proxy.text.detokenizer import Detokenizer, Vocabulary


def output(tokens, choice=0, finish_reason=None, last=False):
    return Output(
        request="r", choice=choice, position=0, tokens=tokens, finish_reason=finish_reason, last=last
    )


async def others_run():
    for _ in range(5):
        await asyncio.sleep(0)


def test_puts_before_a_read_merge_and_the_latest_finish_reason_wins():
    collector, first = Collector(), output([1], finish_reason="length")
    for each in first, output([2, 3]), output([4], finish_reason="stop"), output([]):
        collector.put(each)
    assert asyncio.run(collector.get()) == {0: Delta([1, 2, 3, 4], "stop")}
    assert first.tokens == [1]


def test_interleaved_choices_merge_by_index():
    collector = Collector()
    for each in output([1], 1), output([2], 0), output([3], 1, "stop"), output([4], 0):
        collector.put(each)
    assert asyncio.run(collector.get()) == {0: Delta([2, 4], None), 1: Delta([1, 3], "stop")}


def test_a_waiting_reader_wakes_and_gets_each_token_once():
    async def scenario():
        collector = Collector()
        for token in 1, 2:
            reader = asyncio.create_task(collector.get())
            await others_run()
            assert not reader.done()
            collector.put(output([token]))
            assert await reader == {0: Delta([token], None)}

    asyncio.run(scenario())


@pytest.mark.parametrize("unread", [False, True])
def test_an_error_replaces_the_slot_and_wakes_the_reader(unread):
    async def scenario():
        collector = Collector()
        reader = asyncio.create_task(collector.get())
        await others_run()
        if unread:
            collector.put(output([1]))
        collector.fail(KeyError("first"))
        collector.put(output([2]))
        collector.fail(ValueError("second"))
        await reader

    with pytest.raises(KeyError, match="first"):
        asyncio.run(scenario())


def test_a_stalled_client_holds_up_nobody_and_then_gets_one_merged_event():
    tokenizer = Tokenizer(models.WordLevel({"x": 1}, "x"))
    tokenizer.decoder = decoders.Fuse()
    vocabulary = Vocabulary(tokenizer)

    def client(reading):
        collector, bodies = Collector(), []

        async def send(message):
            bodies.append(message.get("body"))
            await reading.wait()

        reply = Reply(CompletionBody(prompt="", stream=True), "r", "model", 1, None)
        writer = ChoiceWriter(Detokenizer(vocabulary), Request("r", [1], 500), None)
        answer = Answer(collector, [writer], reply, lambda: None, None, 60)
        return collector, bodies, asyncio.create_task(answer({}, asyncio.Event().wait, send))

    async def scenario():
        always, later = asyncio.Event(), asyncio.Event()
        always.set()
        (brisk, brisk_bodies, brisk_task), (stalled, stalled_bodies, stalled_task) = (
            client(always),
            client(later),
        )
        for step in range(500):
            for collector in brisk, stalled:
                collector.put(output([1], finish_reason="length" if step == 499 else None, last=step == 499))
            await others_run()
        assert brisk_task.done() and len(brisk_bodies) == 501
        later.set()
        await stalled_task
        _, merged = stalled_bodies
        assert b'"' + b"x" * 500 + b'"' in merged

    asyncio.run(scenario())
