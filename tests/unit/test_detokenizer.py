"""A prompt's text and its output's add up to the tokenizer's decode of the whole sequence."""

from typing import NamedTuple

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from p2pkv.protocol.logprobs import PAIR
from p2pkv.protocol.requests import Request
from p2pkv_proxy.api.completions.logprobs import completion_logprobs
from p2pkv_proxy.app.choices import ChoiceWriter, Echo
from p2pkv_proxy.dispatch.collector import Delta
from p2pkv_proxy.generation.events import ScoredTokens
from p2pkv_proxy.generation.request import GenerationRequest
from p2pkv_proxy.text.tokenizer import Tokenizer
from tests.support.tokenizer_styles import STYLES

WITH_LOGPROBS = GenerationRequest(input=[], template=Request("r", [0], 1, logprobs=0), num_logprobs=0)
WORDS = ["The", " ", " blue", "\n", "é", "世界", "天空", "😀", "\ufffd", " .", "s", "<|start|>"]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """For each style, the proxy's tokenizer and the library's."""
    pairs = {}
    for style, make in STYLES.items():
        folder = tmp_path_factory.mktemp(style)
        library = make()
        library.save_pretrained(folder)
        pairs[style] = Tokenizer(folder), library.backend_tokenizer
    return pairs


class Written(NamedTuple):
    pieces: list[str]  # the text of each group of tokens
    offsets: list[int]  # of all the tokens


def write(tokenizer, prompt, groups, echo=None):
    (detokenizer,) = tokenizer.detokenizers(prompt, 1, echoed=bool(echo))
    writer = ChoiceWriter(0, detokenizer, WITH_LOGPROBS, echo)
    pieces = []
    offsets = []
    for count, group in enumerate(groups, 1):
        update = writer.write(Delta(group, "length" if count == len(groups) else None), [])
        pieces += [event.text for event in update.events]
        offsets += update.logprobs.offsets
    return Written(pieces, offsets)


@pytest.mark.parametrize("style", STYLES)
@given(words=st.lists(st.sampled_from(WORDS), min_size=1, max_size=8))
def test_any_split_of_a_text_adds_up_to_it_even_inside_a_character(tokenizers, style, words):
    tokenizer, library = tokenizers[style]
    tokens = library.encode("".join(words)).ids
    whole = library.decode(tokens)
    for split in range(1, len(tokens) + 1):
        prompt = tokens[:split]
        output = tokens[split:]
        # An echo prints special tokens, which the decode of the whole leaves out.
        prompt_text, offsets = tokenizer.echo([token for token in prompt if token > 2], False)
        pieces, _ = write(tokenizer, prompt, [output], Echo(prompt_text, prompt, offsets))
        assert pieces == [whole]
        if "\ufffd" not in library.decode(prompt):
            (output_text,) = write(tokenizer, prompt, [output]).pieces
            assert library.decode(prompt) + output_text == whole


@pytest.mark.parametrize("style", STYLES)
@given(data=st.data())
def test_any_tokens_in_any_groups_give_the_text_of_one_decode(tokenizers, style, data):
    tokenizer, library = tokenizers[style]
    tokens = st.integers(0, library.get_vocab_size() + 5)
    prompt = data.draw(st.lists(tokens, max_size=6))
    groups = data.draw(st.lists(st.lists(tokens, min_size=1, max_size=5), min_size=1, max_size=8))
    whole = library.decode(prompt + [token for group in groups for token in group])
    prompt_text = library.decode(prompt)
    # Invalid bytes can change the characters next to them, even across the end of the prompt.
    assume(whole.startswith(prompt_text) and not prompt_text.endswith("\ufffd"))
    assert prompt_text + "".join(write(tokenizer, prompt, groups).pieces) == whole


@pytest.mark.parametrize("style", ["byte_level", "gemma"])
def test_a_character_that_the_output_does_not_finish_stays_in_the_prompt(tokenizers, style):
    tokenizer, library = tokenizers[style]
    prompt = library.encode("s😀").ids[:-1]
    output = library.encode("s").ids
    assert write(tokenizer, prompt, [output]) == (["s"], [0])
    text, offsets = tokenizer.echo(prompt, False)
    echoed = write(tokenizer, prompt, [output], Echo(text, prompt, offsets))
    assert echoed.pieces == [library.decode(prompt + output)]


def test_a_character_is_held_back_until_it_is_whole(tokenizers):
    tokenizer, library = tokenizers["byte_level"]
    groups = [[token] for token in library.encode("😀!").ids]
    assert write(tokenizer, [], groups).pieces == ["", "", "", "😀", "!"]


@pytest.mark.parametrize(
    ("prompt", "text"),
    [("", "blue"), ("The", " blue"), ("The 天空", " blue"), ("The" + "<|start|>" * 9, " blue")],
)
def test_a_first_word_keeps_its_space_only_after_a_prompt(tokenizers, prompt, text):
    tokenizer, library = tokenizers["llama2"]
    output = [library.token_to_id("▁blue")]
    assert write(tokenizer, library.encode(prompt).ids, [output]).pieces == [text]


def test_offsets_point_at_each_tokens_first_character(tokenizers):
    tokenizer, library = tokenizers["llama2"]
    encoding = library.encode("The天\n空 blue")
    _, offsets = write(tokenizer, [], [[token] for token in encoding.ids])
    assert offsets == [start for start, _ in encoding.offsets]


def test_top_logprobs_with_the_same_text_are_all_listed(tokenizers):
    tokenizer, library = tokenizers["llama2"]
    letter, byte, other = map(library.token_to_id, ("a", "<0x61>", "s"))
    likeliest = PAIR.pack(byte, -1) + PAIR.pack(letter, -2)
    records = [PAIR.pack(letter, -2) + likeliest, PAIR.pack(other, -3) + likeliest]
    logprobs = completion_logprobs(ScoredTokens([letter, other], records, [0, 1]), tokenizer.describe)
    assert list(logprobs["top_logprobs"]) == [
        {f"token_id:{byte}": -1, "a": -2},
        {"a": -1, f"token_id:{letter}": -2, "s": -3},
    ]
