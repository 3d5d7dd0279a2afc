"""Stop strings: the worker matches them on tokens' bytes, and the proxy keeps them out of the text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from p2pkv.protocol.requests import ChoiceState, Request
from p2pkv.protocol.token_bytes import TokenBytes
from p2pkv.scheduling.choice import Choice, ChoiceOptions
from p2pkv_proxy.app.choices import ChoiceWriter
from p2pkv_proxy.app.preparation import special_tokens_in
from p2pkv_proxy.dispatch.collector import Delta
from p2pkv_proxy.generation.request import GenerationRequest
from p2pkv_proxy.text.detokenizer import Detokenizer, Vocabulary
from p2pkv_proxy.text.stops import StopFilter
from tests.support import checkpoints

BYTE_LEVEL = checkpoints.tokenizer().backend_tokenizer
BYTES_OF = TokenBytes(BYTE_LEVEL).bytes_of
WORDS = st.text("abé", min_size=1, max_size=4)


@given(st.text())
def test_the_token_bytes_of_a_text_add_up_to_it(text):
    assert b"".join(map(BYTES_OF, BYTE_LEVEL.encode(text).ids)) == text.encode()


def test_special_and_unknown_tokens_have_no_token_bytes():
    assert [BYTES_OF(1), BYTES_OF(10_000)] == [b"", b""]


def test_sentencepiece_words_keep_their_space_and_a_fallback_token_is_one_byte():
    pieces = ["▁the", "s", "<0xC3>", "<0xA9>", "\ufffd"]
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "s"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    token_bytes = list(map(TokenBytes(tokenizer).bytes_of, range(5)))
    assert token_bytes == [b" the", b"s", b"\xc3", b"\xa9", "\ufffd".encode()]


@given(st.lists(WORDS, min_size=1, max_size=8), st.lists(WORDS, min_size=1, max_size=3))
def test_the_text_ends_before_the_first_stop_string_however_it_is_cut(pieces, stops):
    request = Request(id="r", prompt=[1], max_tokens=len(pieces), stop_strings=stops)
    choice = Choice.empty(ChoiceOptions(request, frozenset(), lambda token: pieces[token].encode()))
    stop_filter = StopFilter(stops)
    given_out = ""
    for token, piece in enumerate(pieces):
        choice.append(token, None)
        stop_filter.add(piece)
        if choice.finish_reason:
            given_out += stop_filter.end(choice.stop_reason)
            break
        given_out += stop_filter.release()

    texts = ["".join(pieces[: count + 1]) for count in range(len(pieces))]
    text = next((text for text in texts if any(stop in text for stop in stops)), texts[-1])
    starts = [text.find(stop) for stop in stops if stop in text]
    assert given_out == text[: min(starts, default=None)]
    assert choice.finish_reason == ("stop" if starts else "length")


@given(
    pieces=st.lists(WORDS, min_size=1, max_size=8),
    stops=st.lists(WORDS, max_size=2),
    eos_token=st.integers(0, 16),
    min_tokens=st.integers(0, 8),
    max_tokens=st.integers(1, 10),
)
def test_a_replay_ends_as_appending_each_token_does(pieces, stops, eos_token, min_tokens, max_tokens):
    request = Request("r", [1], max_tokens, min_tokens=min_tokens, stop_strings=stops)
    empty = Choice.empty(ChoiceOptions(request, frozenset([eos_token]), lambda token: pieces[token].encode()))
    tokens = list(range(len(pieces)))
    appended = empty.fork()
    for token in tokens:
        if not appended.finish_reason:
            appended.append(token, None)

    replayed = empty.replay(0, ChoiceState(tokens))
    assert (replayed.tokens == tokens) == (appended.tokens == tokens)
    if appended.tokens == tokens:
        assert replayed.finish_reason == appended.finish_reason
        assert (replayed.stop_reason, replayed.text_tail) == (appended.stop_reason, appended.text_tail)


@pytest.mark.parametrize(
    ("written", "stops", "text", "stop"),
    [
        ("one<|stop|>two", ["<|stop|>"], "one", "<|stop|>"),
        ("one\n<|start|>user two", ["\n<|start|>user"], "one", "\n<|start|>user"),
        ("one<|start|>used<|start|>user!", ["<|start|>user"], "oneused", "<|start|>user"),
        ("one<|start|>us", ["<|start|>user"], "oneus", None),
        # A special token that no stop string names has no text.
        ("one<|stop|>two", ["stop", "<|"], "onetwo", None),
        ("one<|stop|>two", ["et", "<|start|>"], "on", "et"),
    ],
)
def test_a_stop_string_may_name_special_tokens(written, stops, text, stop):
    vocabulary = Vocabulary(BYTE_LEVEL)
    tokens = BYTE_LEVEL.encode(written).ids
    special_texts = special_tokens_in(stops, vocabulary.special_texts)
    request = Request("r", [1], len(tokens), stop_strings=stops, stop_special_texts=special_texts)
    choice = Choice.empty(ChoiceOptions(request, frozenset(), BYTES_OF))
    writer = ChoiceWriter(0, Detokenizer(vocabulary), GenerationRequest(input=[], template=request))
    given_out = ""
    for token in tokens:
        choice.append(token, None)
        (event,) = writer.write(Delta([token], choice.finish_reason, stop=choice.stop_reason), []).events
        given_out += event.text
        if choice.finish_reason:
            break
    assert (given_out, choice.stop_reason) == (text, stop)
