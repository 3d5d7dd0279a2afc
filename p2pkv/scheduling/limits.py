"""What a worker can hold, and what it has done."""

from dataclasses import dataclass

from p2pkv.protocol.requests import Request


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    vocab_size: int
    eos_ids: frozenset[int]
    prefix_caching: bool = True
    num_state_slots: int = 0  # for a model with recurrent layers
    num_state_snapshots: int = 0

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def fork_blocks(self, prompt_tokens: int, output_tokens: int) -> int:
        """The blocks that a sample or beam needs besides those that the prompt fills."""
        if not output_tokens:
            return 0
        return self.blocks_for(prompt_tokens + output_tokens) - prompt_tokens // self.block_size

    def objection(self, request: Request, moves_on: bool) -> str | None:
        """Why this worker could never run a request. The proxy checks the same, but we index with these."""
        prompt, output = len(request.prompt), 0 if moves_on else request.max_tokens - 1  # the last has no KV
        blocks = self.blocks_for(prompt + output) + (request.width - 1) * self.fork_blocks(prompt, output)
        if prompt + output > self.max_model_len or blocks > self.num_blocks:
            return f"{request.width} sequences of {prompt + output} tokens can never fit on this worker"
        if request.width > self.max_num_seqs:
            return f"{request.width} sequences exceed this worker's --max-num-seqs"
        highest = max([max(request.prompt), *request.biased_tokens, *(request.stop_tokens or [])])
        if highest >= self.vocab_size:
            return "the request holds a token beyond the vocabulary"
        return None


@dataclass
class Counters:
    steps: int = 0
    prompt_tokens_computed: int = 0
    tokens_recomputed: int = 0
    tokens_generated: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    requests_moved: int = 0
    dead_ends: int = 0
    copy_violations: int = 0
