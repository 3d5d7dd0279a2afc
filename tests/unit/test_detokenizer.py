import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from p2pkv_proxy.text.detokenizer import Detokenizer
from tests.support import checkpoints

BYTE_LEVEL = checkpoints.tokenizer().backend_tokenizer
PRINTABLE = frozenset(range(3, BYTE_LEVEL.get_vocab_size()))


def in_groups(detokenizer, groups):
    return [detokenizer.add(group, final=index == len(groups) - 1) for index, group in enumerate(groups)]


@given(st.lists(st.lists(st.integers(0, 400), max_size=5), min_size=1, max_size=12))
def test_any_tokens_in_any_groups_give_the_text_of_one_decode(groups):
    pieces = in_groups(Detokenizer(BYTE_LEVEL.decode, PRINTABLE, []), groups)
    assert "".join(pieces) == BYTE_LEVEL.decode([token for group in groups for token in group])


def test_a_character_is_held_back_until_it_is_whole():
    groups = [[token] for token in BYTE_LEVEL.encode("😀!").ids]
    assert in_groups(Detokenizer(BYTE_LEVEL.decode, PRINTABLE, []), groups) == ["", "", "", "😀", "!"]


@pytest.mark.parametrize(("prompt", "text"), [([], "the worlds é the"), ([0], " the worlds é the")])
def test_a_first_word_keeps_its_space_only_after_a_prompt(prompt, text):
    pieces = ["▁the", "▁world", "s", "▁", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "s"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    detokenizer = Detokenizer(tokenizer.decode, frozenset(range(6)), prompt)
    assert "".join(in_groups(detokenizer, [[0], [1], [2], [3], [4], [5], [0]])) == text
