"""What one process would generate: transformers' model and processors, in loops with no cache or batch."""

from dataclasses import dataclass

import torch
import transformers

from p2pkv.ops import noise
from tests.support.checkpoints import EOS, reference


@torch.no_grad()
def logits_of(model, tokens):
    """A row for each position: the logits of the token after it."""
    return reference(model)(torch.tensor([tokens]), use_cache=False).logits[0]


def steered(scores, prompt, output, fields, allowed=None):
    scores = scores.clone()
    for token, bias in fields.get("logit_bias", {}).items():
        scores[int(token)] += -torch.inf if bias == -100 else bias
    penalize = transformers.RepetitionPenaltyLogitsProcessor(float(fields.get("repetition_penalty", 1)))
    scores = penalize(torch.tensor([prompt + output]), scores[None])[0]
    for token in set(output):
        scores[token] -= fields.get("presence_penalty", 0) + fields.get(
            "frequency_penalty", 0
        ) * output.count(token)
    if len(output) < fields.get("min_tokens", 0):
        scores[end_ids(fields)] = -torch.inf
    if allowed:
        scores[~allowed(output)] = -torch.inf
    return scores


def end_ids(fields):
    return sorted({*fields.get("stop_token_ids", []), *([] if fields.get("ignore_eos") else EOS)})


def finish_reason(output, fields, decode):
    if output[-1] in end_ids(fields) or any(stop in decode(output) for stop in fields.get("stop", [])):
        return "stop"
    return "length" if len(output) == fields["max_tokens"] else None


def sample(model, prompt, fields, choice=0, decode=None, allowed=None):
    """One choice's tokens, with our noise. `fields` are the request's, and the temperature defaults to 0."""
    output = []
    while not (output and finish_reason(output, fields, decode)):
        scores = steered(logits_of(model, prompt + output)[-1], prompt, output, fields, allowed)
        if temperature := fields.get("temperature"):
            scores = scores[None] / temperature
            scores = transformers.TopKLogitsWarper(fields.get("top_k", scores.shape[1]))(None, scores)
            scores = transformers.TopPLogitsWarper(fields.get("top_p", 1.0))(None, scores)
            scores = transformers.MinPLogitsWarper(fields.get("min_p", 0.0))(None, scores)[0]
            key = noise.sample_key(fields["seed"], choice, len(prompt + output))
            scores = scores - (-noise.uniform(key, torch.arange(len(scores))).log()).log()
        output.append(int(scores.argmax()))
    return output


@dataclass
class Beam:
    tokens: list
    total: float
    finish_reason: str | None = None
    score: float = 0.0


def search(logprobs_after, fields, decode=None):
    """A plain beam search over every continuation. `logprobs_after(output)` gives the next token's."""
    final = fields.get("best_of", fields.get("n", 1))
    widths, power = fields.get("beam_width_array") or [final], fields.get("length_penalty", 1.0)
    rate, stopping = fields.get("beam_search_diversity_rate", 0), fields.get("early_stopping", False)
    live, pool = [Beam([], 0.0)], []
    for step in range(fields["max_tokens"]):
        width = widths[min(step, len(widths) - 1)]
        candidates = [
            (beam.total + logprob + rate * index, [*beam.tokens, token], beam.total + logprob)
            for index, beam in enumerate(live)
            for token, logprob in enumerate(logprobs_after(beam.tokens))
            if logprob > -torch.inf
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        best = [
            Beam(tokens, total, finish_reason(tokens, fields, decode), total / (step + 1) ** power)
            for _, tokens, total in candidates[: width * max(2, 1 + len(end_ids(fields)))]
        ]
        pool = sorted(pool + [beam for beam in best[:width] if beam.finish_reason], key=lambda b: -b.score)[
            :final
        ]
        live = [beam for beam in best if not beam.finish_reason][:width]
        if not live:
            break
        length = fields["max_tokens"] if stopping == "never" else step + 1
        hope = max(beam.total for beam in live) / length**power
        if len(pool) == final and (stopping is True or hope <= pool[-1].score):
            break
    return pool[: fields.get("n", 1)]


def model_search(model, prompt, fields, decode=None, allowed=None):
    def logprobs_after(output):
        logprobs = logits_of(model, prompt + output)[-1].log_softmax(0)
        return steered(logprobs, prompt, output, fields, allowed).tolist()

    return search(logprobs_after, fields, decode)


def transformers_search(model, prompt, fields):
    """`generate`'s own beams. It pads them, and gives no finish reasons, so those come from the tokens."""
    ids, ends = torch.tensor([prompt]), end_ids(fields)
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
    for padded, score in zip(
        result.sequences[:, len(prompt) :].tolist(), result.sequences_scores, strict=True
    ):
        tokens = padded[: next((at + 1 for at, token in enumerate(padded) if token in ends), None)]
        beams.append(Beam(tokens, 0.0, "stop" if tokens[-1] in ends else "length", float(score)))
    return beams


def logprobs_of(model, prompt, output):
    """Each output position's log-probs, and those of the tokens that were taken."""
    rows = logits_of(model, prompt + output[:-1])[len(prompt) - 1 :].log_softmax(1)
    return rows, rows[torch.arange(len(output)), output].tolist()
