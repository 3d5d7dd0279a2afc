"""How a request's outputs reach the task that writes its reply, however slowly its client reads."""

import asyncio

import pytest
from tokenizers import Tokenizer, decoders, models

from p2pkv.protocol.requests import Output, Request
from p2pkv_proxy.api.adapter import ReplyContext
from p2pkv_proxy.api.completions.bodies import CompletionBody
from p2pkv_proxy.api.completions.reply import CompletionReply
from p2pkv_proxy.app.answer import Answer
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.app.preparation import PreparedBody
from p2pkv_proxy.dispatch.collector import Collector, Delta
from p2pkv_proxy.generation.request import GenerationRequest
from p2pkv_proxy.text.detokenizer import Detokenizer, Vocabulary


def output(tokens, choice=0, finish_reason=None, last=False):
    return Output(
        request_id="r", choice=choice, position=0, tokens=tokens, finish_reason=finish_reason, last=last
    )


async def let_other_tasks_run():
    for _ in range(5):
        await asyncio.sleep(0)


def test_puts_before_a_read_merge_and_the_latest_finish_reason_wins():
    collector = Collector()
    first = output([1], finish_reason="length")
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
            await let_other_tasks_run()
            assert not reader.done()
            collector.put(output([token]))
            assert await reader == {0: Delta([token], None)}

    asyncio.run(scenario())


@pytest.mark.parametrize("unread", [False, True])
def test_the_first_error_replaces_what_is_unread_and_wakes_the_reader(unread):
    async def scenario():
        collector = Collector()
        reader = asyncio.create_task(collector.get())
        await let_other_tasks_run()
        if unread:
            collector.put(output([1]))
        collector.fail(KeyError("first"))
        collector.put(output([2]))
        collector.fail(ValueError("second"))
        await reader

    with pytest.raises(KeyError, match="first"):
        asyncio.run(scenario())


class StreamingClient:
    """Reads a streamed answer while `is_reading` is set. Token 1 is the text "x"."""

    def __init__(self):
        tokenizer = Tokenizer(models.WordLevel({"x": 1}, "x"))
        tokenizer.decoder = decoders.Fuse()
        self.collector = Collector()
        self.is_reading = asyncio.Event()
        self.bodies = []
        request = GenerationRequest(input=[[1]], template=Request("r", [1], 500))
        context = ReplyContext(reply_id="r", model="model", describe=None)
        prepared = PreparedBody(
            id="r",
            request=request,
            prompts=[[1]],
            writers=[ChoiceWriter(0, Detokenizer(Vocabulary(tokenizer)), request)],
            reply=CompletionReply(CompletionBody(prompt="", stream=True), context),
            is_stream=True,
            client_request_id=None,
            num_ignored_fields=0,
        )
        answer = Answer(self.collector, prepared, release=lambda: None, threads=None, keep_alive_s=60)
        never_hangs_up = asyncio.Event().wait
        self.task = asyncio.create_task(answer({}, never_hangs_up, self._send))

    async def _send(self, message):
        self.bodies.append(message.get("body"))
        await self.is_reading.wait()


def test_a_stalled_client_holds_up_nobody_and_then_gets_one_merged_event():
    async def scenario():
        fast = StreamingClient()
        fast.is_reading.set()
        stalled = StreamingClient()
        for step in range(500):
            is_last = step == 499
            for client in fast, stalled:
                client.collector.put(output([1], finish_reason="length" if is_last else None, last=is_last))
            await let_other_tasks_run()
        assert fast.task.done()
        assert len(fast.bodies) == 501
        stalled.is_reading.set()
        await stalled.task
        _, merged = stalled.bodies
        assert b'"' + b"x" * 500 + b'"' in merged

    asyncio.run(scenario())
