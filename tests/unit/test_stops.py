"""Stop strings: the worker matches them on tokens' bytes, and the proxy keeps them out of the text."""

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from p2pkv.protocol.requests import Request
from p2pkv.protocol.spelling import Spelling
from p2pkv.scheduling.choice import Choice, Rules
from p2pkv_proxy.text.stops import StopFilter
from tests.support import checkpoints

BYTE_LEVEL = checkpoints.tokenizer().backend_tokenizer
SPELL = Spelling(BYTE_LEVEL).spell
WORDS = st.text("abé", min_size=1, max_size=4)


@given(st.text())
def test_a_texts_tokens_spell_its_bytes(text):
    assert b"".join(map(SPELL, BYTE_LEVEL.encode(text).ids)) == text.encode()


def test_special_and_unknown_tokens_spell_nothing():
    assert [SPELL(1), SPELL(10_000)] == [b"", b""]


def test_sentencepiece_words_keep_their_space_and_its_bytes_are_bytes():
    pieces = ["▁the", "s", "<0xC3>", "<0xA9>", "\ufffd"]
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "s"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    spelled = list(map(Spelling(tokenizer).spell, range(5)))
    assert spelled == [b" the", b"s", b"\xc3", b"\xa9", "\ufffd".encode()]


@given(st.lists(WORDS, min_size=1, max_size=8), st.lists(WORDS, min_size=1, max_size=3))
def test_the_text_ends_before_the_first_stop_string_however_it_is_cut(pieces, stops):
    request = Request(id="r", prompt=[1], max_tokens=len(pieces), stop_strings=stops)
    choice = Choice.first(Rules(request, frozenset(), lambda token: pieces[token].encode()))
    stop_filter, given_out = StopFilter(stops), ""
    for token, piece in enumerate(pieces):
        choice.commit(token, None)
        if choice.finish_reason:
            given_out += stop_filter.end(piece, choice.stop)
            break
        given_out += stop_filter.add(piece)

    texts = ["".join(pieces[: count + 1]) for count in range(len(pieces))]
    text = next((text for text in texts if any(stop in text for stop in stops)), texts[-1])
    starts = [text.find(stop) for stop in stops if stop in text]
    assert given_out == text[: min(starts, default=None)]
    assert choice.finish_reason == ("stop" if starts else "length")
