"""What a worker can hold, which the scheduler and the model runner must agree on."""

from dataclasses import dataclass
from functools import cached_property

from p2pkv.protocol.cache_specs import CacheGroup, SlidingWindowSpec
from p2pkv.protocol.requests import Request

# A sequence keeps this many blocks from before its window, for a later prompt whose last few tokens differ.
WINDOW_SLACK_BLOCKS = 2


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    cache_groups: tuple[CacheGroup, ...]
    block_size: int
    num_blocks: int
    num_window_blocks: int = 0  # for a model with sliding-window layers
    num_state_slots: int = 0  # for the running sequences of a model with recurrent layers
    num_state_snapshots: int = 0  # for its prefix cache
    num_host_blocks: tuple[int, ...] = ()  # for each cache group, if there is a host tier
    enable_prefix_caching: bool = True
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    vocab_size: int
    eos_ids: frozenset[int]

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def blocks_for_fork(self, num_prompt_tokens: int, num_tokens: int) -> int:
        """The blocks that a sample or beam of `num_tokens` needs, besides the prompt's shared full blocks."""
        if num_tokens == num_prompt_tokens:
            return 0  # it writes nothing, so it can share the prompt's last block too
        return self.blocks_for(num_tokens) - num_prompt_tokens // self.block_size

    def num_cache_blocks(self, group: CacheGroup) -> int:
        """How many of a group's blocks on the device can be in the prefix cache."""
        counts = {
            "full": self.num_blocks,
            "window": self.num_window_blocks,
            "state": self.num_state_snapshots,
        }
        return counts[group.spec.kind]

    @cached_property
    def has_fp8_kv(self) -> bool:
        return any(group.spec.is_fp8 for group in self.cache_groups)

    @cached_property
    def blocks_per_window(self) -> int:
        """The most blocks that a decoding sequence holds for sliding-window layers, if there are any."""
        specs = [group.spec for group in self.cache_groups if isinstance(group.spec, SlidingWindowSpec)]
        if not specs:
            return 0
        num_tokens = max(spec.num_tokens_to_resume + spec.alignment for spec in specs)
        return self.blocks_for(num_tokens) + WINDOW_SLACK_BLOCKS + 2  # neither end need be at a block's edge

    @property
    def window_blocks_to_prefill(self) -> int:
        """What a long prompt holds on its way: a window, the running chunk, and the one being launched."""
        return self.blocks_per_window + 2 * self.blocks_for(self.max_num_batched_tokens)

    @property
    def window_blocks_for_one_request(self) -> int:
        """For one sequence of any length: its prefix hit's window, its last one, and the way between."""
        return 2 * self.blocks_per_window + self.window_blocks_to_prefill

    @property
    def max_windowed_seqs(self) -> int:
        """A request with at most this many sequences fits the pool of the windows, however long it is."""
        if not self.blocks_per_window:
            return self.max_num_seqs
        num_spare_blocks = self.num_window_blocks - self.window_blocks_for_one_request
        return max(0, 1 + num_spare_blocks // self.blocks_per_window)

    def validation_error(self, request: Request, prefill_only: bool) -> str | None:
        """Why this worker could never run a request.

        The proxy checks the same. The worker checks again because it indexes memory with these numbers.
        """
        num_prompt_tokens = len(request.prompt)
        num_tokens = num_prompt_tokens
        if not prefill_only:
            num_tokens += request.max_tokens - 1  # the last token needs no KV
        blocks_per_fork = self.blocks_for_fork(num_prompt_tokens, num_tokens)
        num_blocks = self.blocks_for(num_tokens) + (request.num_seqs - 1) * blocks_per_fork
        max_blocks = self.num_blocks
        if self.blocks_per_window and (1 if prefill_only else request.num_seqs) > self.max_windowed_seqs:
            max_blocks = min(max_blocks, self.num_window_blocks)
        if num_tokens > self.max_model_len or num_blocks > max_blocks:
            return f"{request.num_seqs} sequences of {num_tokens} tokens can never fit on this worker"
        if request.num_seqs > self.max_num_seqs:
            return f"{request.num_seqs} sequences exceed this worker's --max-num-seqs"
        token_lists = request.prompt, request.biased_tokens, request.stop_tokens, request.allowed_tokens
        if max(max(tokens) for tokens in token_lists if tokens) >= self.vocab_size:
            return "the request holds a token beyond the vocabulary"
        return None
