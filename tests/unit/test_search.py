"""Beam search on scripted log-probs. Token 0 ends a beam."""

import itertools
import math

import numpy as np
import pytest

from p2pkv.protocol.requests import Beams, Request
from p2pkv.scheduling.beams import BeamCandidates, BeamSearch, all_final, which_are_done
from p2pkv.scheduling.choice import Choice, ChoiceOptions


def start_search(widths, max_tokens=10, **options):
    request = Request(id="r", prompt=[1], max_tokens=max_tokens, beams=Beams(widths=widths, **options))
    return BeamSearch(request.beams, Choice.empty(ChoiceOptions(request, frozenset([0]))))


def advance(search, *rows):
    """Each row maps a running beam's next tokens to their log-probs. Returns each new beam's parent."""
    candidates = []
    for row in rows:
        entries = [(token, logprob, logprob) for token, logprob in row.items()]
        candidates.append(BeamCandidates(entries, None))
    return search.advance(candidates)


def tokens(beams):
    return [beam.tokens for beam in beams]


def test_the_finish_reduction_equals_a_loop_whatever_the_padding_holds():
    widths = [2, 4, 1]
    for flags in itertools.product([False, True], repeat=12):
        finished = np.array(flags).reshape(3, 4)
        expected = [all(row[:width]) for row, width in zip(finished, widths, strict=True)]
        assert all_final(finished, np.array(widths)).tolist() == expected


def test_searches_of_unequal_widths_end_on_their_own():
    searches = [start_search([width], early_stopping=True) for width in (2, 4, 1)]
    for search in searches:
        advance(search, {0: -1, 1: -2, 2: -3, 3: -4, 4: -5})
    assert which_are_done(searches) == [False, False, True]
    advance(searches[0], {0: -1, 1: -2}, {1: -1})
    assert which_are_done(searches) == [True, False, True]


def test_a_finished_beam_is_kept_once_and_another_takes_its_place():
    search = start_search([2])
    advance(search, {1: -1, 2: -2})
    assert advance(search, {0: -0.1, 3: -0.5, 4: -5}, {5: -0.2}) == [0, 1]
    assert tokens(search.running) == [[1, 3], [2, 5]]
    assert tokens(search.finished) == [[1, 0]]
    assert advance(search, {6: -3, 7: -4}, {8: -0.1, 9: -0.2}) == [1, 1]
    assert tokens(search.running) == [[2, 5, 8], [2, 5, 9]]
    assert tokens(search.finished) == [[1, 0]]
    assert [beam.score for beam in search.running] == pytest.approx([-2.3, -2.4])
    assert search.finished[0].finish_reason == "stop"
    assert search.beam_score(search.finished[0]) == -0.55


def test_a_finished_candidate_beyond_the_width_is_not_kept():
    search = start_search([2])
    advance(search, {1: -1, 0: -3, 2: -2, 3: -4})
    assert tokens(search.running) == [[1], [2]]
    assert search.finished == []


@pytest.mark.parametrize(("early_stopping", "is_done"), [(True, True), (False, False), ("never", False)])
def test_a_running_beam_that_outscores_the_finished_ones_joins_them_only_at_the_length_limit(
    early_stopping, is_done
):
    search = start_search([2], max_tokens=3, early_stopping=early_stopping)
    advance(search, {1: -0.1, 0: -3, 2: -4})
    advance(search, {1: -0.1, 0: -3.9, 2: -5}, {1: -5})
    assert search.beam_score(search.running[0]) > search.beam_score(search.finished[0])
    assert tokens(search.finished) == [[1, 0], [0]]
    assert which_are_done([search]) == [is_done]
    advance(search, {1: -0.1, 2: -9}, {1: -9})
    assert [(beam.tokens, beam.finish_reason) for beam in search.finished] == [
        ([1, 1, 1], "length"),
        ([1, 0], "stop"),
    ]
    assert which_are_done([search]) == [True]


def test_diversity_changes_the_ranking_and_no_stored_score():
    search = start_search([2], diversity_rate=1.0)
    advance(search, {1: -1, 2: -1.5})
    assert advance(search, {3: -1, 4: -1.1}, {5: -1}) == [1, 0]
    assert [beam.score for beam in search.running] == [-2.5, -2]


def test_tokens_that_are_ruled_out_never_become_beams():
    search = start_search([3])
    advance(search, {1: -1, 2: -math.inf, 3: -math.inf})
    assert tokens(search.running) == [[1]]
