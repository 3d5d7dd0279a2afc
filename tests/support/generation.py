"""The reference for generation: transformers' model and logits processors, with no cache and no batching.

Throughout, `fields` are the fields of an HTTP request, `decode` turns tokens into text, and `allowed` takes
the output so far and returns a grammar's mask for the next token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import transformers

from p2pkv.ops import noise
from tests.support.checkpoints import EOS, reference


@torch.no_grad()
def logits_of(model, tokens):
    """A row for each position: the logits of the token after it."""
    return reference(model)(torch.tensor([tokens]), use_cache=False).logits[0]


def process_logits(scores, prompt, output, fields, allowed=None):
    scores = scores.clone()
    for token, bias in fields.get("logit_bias", {}).items():
        scores[int(token)] += -torch.inf if bias == -100 else bias
    penalize = transformers.RepetitionPenaltyLogitsProcessor(float(fields.get("repetition_penalty", 1)))
    scores = penalize(torch.tensor([prompt + output]), scores[None])[0]
    presence_penalty = fields.get("presence_penalty", 0)
    frequency_penalty = fields.get("frequency_penalty", 0)
    for token in set(output):
        scores[token] -= presence_penalty + frequency_penalty * output.count(token)
    if len(output) < fields.get("min_tokens", 0):
        scores[end_ids(fields)] = -torch.inf
    if allowed:
        scores[~allowed(output)] = -torch.inf
    return scores


def end_ids(fields):
    """The tokens that end a choice."""
    ids = set(fields.get("stop_token_ids", []))
    if not fields.get("ignore_eos"):
        ids.update(EOS)
    return sorted(ids)


def finish_reason(output, fields, decode):
    if output[-1] in end_ids(fields) or any(stop in decode(output) for stop in fields.get("stop", [])):
        return "stop"
    return "length" if len(output) == fields["max_tokens"] else None


def sample(model, prompt, fields, choice=0, decode=None, allowed=None):
    """Sample one choice's tokens with p2pkv's own noise. Here the temperature defaults to 0."""
    output = []
    while not (output and finish_reason(output, fields, decode)):
        scores = process_logits(logits_of(model, prompt + output)[-1], prompt, output, fields, allowed)
        if temperature := fields.get("temperature"):
            scores = scores[None] / temperature
            scores = transformers.TopKLogitsWarper(fields.get("top_k", scores.shape[1]))(None, scores)
            scores = transformers.TopPLogitsWarper(fields.get("top_p", 1.0))(None, scores)
            scores = transformers.MinPLogitsWarper(fields.get("min_p", 0.0))(None, scores)[0]
            key = noise.sample_key(fields["seed"], choice, len(prompt + output))
            uniform = noise.uniform(key, torch.arange(len(scores)))
            gumbel_noise = -torch.log(-torch.log(uniform))
            scores = scores + gumbel_noise
        output.append(int(scores.argmax()))
    return output


@dataclass
class Beam:
    tokens: list
    total: float  # the sum of its processed log-probs
    finish_reason: str | None = None
    score: float = 0.0  # that sum with the length penalty


class Candidate(NamedTuple):
    tokens: list
    total: float
    ranking_score: float  # the total with the diversity bonus


def search(logprobs_after, fields, decode=None):
    """A plain beam search over every continuation. `logprobs_after(output)` gives the next token's."""
    final_width = fields.get("best_of", fields.get("n", 1))
    widths = fields.get("beam_width_array") or [final_width]
    length_penalty = fields.get("length_penalty", 1.0)
    diversity_rate = fields.get("beam_search_diversity_rate", 0)
    early_stopping = fields.get("early_stopping", False)
    running = [Beam([], 0.0)]
    finished = []
    for length in range(1, fields["max_tokens"] + 1):
        width = widths[min(length, len(widths)) - 1]
        candidates = []
        for index, beam in enumerate(running):
            for token, logprob in enumerate(logprobs_after(beam.tokens)):
                if logprob > -torch.inf:
                    total = beam.total + logprob
                    candidates.append(Candidate([*beam.tokens, token], total, total + diversity_rate * index))
        candidates.sort(key=lambda candidate: -candidate.ranking_score)
        num_kept = width * max(2, 1 + len(end_ids(fields)))
        best = [
            Beam(tokens, total, finish_reason(tokens, fields, decode), total / length**length_penalty)
            for tokens, total, _ in candidates[:num_kept]
        ]

        finished += [beam for beam in best[:width] if beam.finish_reason]
        finished.sort(key=lambda beam: -beam.score)
        del finished[final_width:]
        running = [beam for beam in best if not beam.finish_reason][:width]
        if not running:
            break
        assumed_length = fields["max_tokens"] if early_stopping == "never" else length
        best_running_score = max(beam.total for beam in running) / assumed_length**length_penalty
        if len(finished) == final_width and (
            early_stopping is True or best_running_score <= finished[-1].score
        ):
            break
    return finished[: fields.get("n", 1)]


def model_search(model, prompt, fields, decode=None, allowed=None):
    """The plain search above, on a model's log-probs."""

    def logprobs_after(output):
        logprobs = logits_of(model, prompt + output)[-1].log_softmax(0)
        return process_logits(logprobs, prompt, output, fields, allowed).tolist()

    return search(logprobs_after, fields, decode)


def transformers_search(model, prompt, fields):
    """transformers' own beam search. It pads its beams and gives no finish reasons, so we work those out."""
    ids = torch.tensor([prompt])
    ends = end_ids(fields)
    biases = [[[int(token)], float(bias)] for token, bias in fields.get("logit_bias", {}).items()]
    result = reference(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=fields.get("best_of", fields["n"]),
        num_return_sequences=fields["n"],
        max_new_tokens=fields["max_tokens"],
        min_new_tokens=fields.get("min_tokens"),
        length_penalty=fields.get("length_penalty", 1.0),
        early_stopping=fields.get("early_stopping", False),
        repetition_penalty=fields.get("repetition_penalty", 1.0),
        sequence_bias=biases or None,
        eos_token_id=ends,
        pad_token_id=0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    beams = []
    padded_outputs = result.sequences[:, len(prompt) :].tolist()
    for padded, score in zip(padded_outputs, result.sequences_scores, strict=True):
        length = next((index + 1 for index, token in enumerate(padded) if token in ends), len(padded))
        tokens = padded[:length]
        beams.append(Beam(tokens, 0.0, "stop" if tokens[-1] in ends else "length", float(score)))
    return beams


def logprobs_of(model, prompt, output):
    """Return a row of log-probs for each output position, and the log-prob of each output token."""
    rows = logits_of(model, prompt + output[:-1])[len(prompt) - 1 :].log_softmax(1)
    return rows, rows[torch.arange(len(output)), output].tolist()
