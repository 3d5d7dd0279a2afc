"""A step's inputs in one buffer at fixed places: one copy to the device, and CUDA graphs can read it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from p2pkv.ops.batch import NULL_SLOT, QUERY_TILE, STATE_COLUMNS, Batch, SampleRows, StateRows
from p2pkv.ops.noise import sample_key
from p2pkv.scheduling.limits import Limits
from p2pkv.scheduling.plan import Plan

MIN_TEMPERATURE = 1e-5  # below this, dividing by it can overflow, and the sample is the greedy token anyway


class Inputs:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        seqs = limits.max_num_seqs
        tokens = max(limits.max_num_batched_tokens, seqs)
        self._recurrent = bool(limits.num_state_slots)
        tiles = seqs + tokens // QUERY_TILE
        state_sizes = {"state_table": STATE_COLUMNS * seqs, "runs": 2 * seqs, "tile_rows": tiles}
        sizes = {
            **dict.fromkeys(("tokens", "positions", "table_starts"), tokens),
            **dict.fromkeys(("last_tokens", "temperature", "top_p", "top_k", "log_min_p"), seqs),
            "keys": 2 * seqs,
            "tiles": 2 * tiles,
            **{name: size * self._recurrent for name, size in state_sizes.items()},
            "blocks": seqs * limits.blocks_for(limits.max_model_len),  # last: only its start is copied
        }
        self._places: dict[str, slice] = {}
        end = 0
        for name, size in sizes.items():
            self._places[name] = slice(end, end + size)
            end += -(-size // 4) * 4  # Triton compiles anew for a pointer that is not 16-byte aligned
        self._block_size = limits.block_size
        self._buffer = torch.zeros(end, dtype=torch.int32, device=device)
        self._on_device = {name: self._buffer[place] for name, place in self._places.items()}
        # Two on the host: step n+1 is written while step n's copy may still be queued.
        self._hosts = [
            torch.zeros(end, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in range(2)
        ]
        self._host_views = [
            {name: host.numpy()[place] for name, place in self._places.items()} for host in self._hosts
        ]
        self.state_table = self._on_device["state_table"].view(seqs * self._recurrent, STATE_COLUMNS)
        self.tokens = self.decodes = self.tiles = self.samples = self._long_chunks = 0
        self.computed_samples = 0  # the others come last, and their logits are from an earlier step

    def load(self, plan: Plan, padded: int = 0) -> None:
        """Send a plan to the device, filled up to `padded` tokens."""
        self._hosts.reverse()
        self._host_views.reverse()
        host = self._host_views[0]
        computed = [chunk for chunk in plan if chunk.tokens]
        self.computed_samples = sum(len(chunk.choices) for chunk in computed)
        table_end = self._place_tokens(computed, host)
        self._place_samples(plan, host)
        if self._recurrent:
            self._place_states(computed, host)
        host["tokens"][self.tokens : padded] = host["table_starts"][self.tokens : padded] = 0
        host["positions"][self.tokens : padded] = -1
        used = self._places["blocks"].start + table_end
        self._buffer[:used].copy_(self._hosts[0][:used], non_blocking=True)

    def token_ids(self, count: int, previous_samples: Tensor) -> Tensor:
        """The input ids, with those that the host has not seen yet taken from the previous step."""
        tokens = self._on_device["tokens"][:count]
        # A failed sample is -1. Its sequence is about to end, and any valid id will do until then.
        return torch.where(tokens < 0, previous_samples[(~tokens).clamp(min=0)].clamp(min=0), tokens)

    def batch(self, tokens: int, decodes: int, tiles: int) -> Batch:
        at, states = self._on_device, None
        if self._recurrent:
            runs = at["runs"].view(-1, 2)[: decodes + self._long_chunks]
            states = StateRows(self.state_table, runs, at["tile_rows"])
        return Batch(
            positions=at["positions"][:tokens],
            table_starts=at["table_starts"][:tokens],
            blocks=at["blocks"],
            tiles=at["tiles"].view(-1, 2)[:tiles],
            decodes=decodes,
            block_size=self._block_size,
            states=states,
        )

    def last_tokens(self) -> Tensor:
        """The token that each of the `computed_samples` follows."""
        return self._on_device["last_tokens"][: self.computed_samples]

    def sample_rows(self) -> SampleRows:
        at, count = self._on_device, self.samples
        return SampleRows(
            temperature=at["temperature"][:count].view(torch.float32),
            top_p=at["top_p"][:count].view(torch.float32),
            top_k=at["top_k"][:count],
            log_min_p=at["log_min_p"][:count].view(torch.float32),
            keys=at["keys"].view(-1, 2)[:count],
        )

    def _place_tokens(self, plan: Plan, host: dict[str, NDArray[np.int32]]) -> int:
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        tiles: list[int] = []
        blocks: list[int] = []
        for chunk in plan:
            count = len(chunk.tokens)
            if count > 1:
                for offset in range(0, count, QUERY_TILE):
                    tiles += len(tokens) + offset, min(QUERY_TILE, count - offset)
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.stop)
            table_starts += [len(blocks)] * count
            blocks += chunk.blocks
        lists = {"tokens": tokens, "positions": positions, "table_starts": table_starts, "tiles": tiles}
        for name, values in (lists | {"blocks": blocks}).items():
            host[name][: len(values)] = values
        self.tokens, self.tiles = len(tokens), len(tiles) // 2
        self.decodes = sum(len(chunk.tokens) == 1 for chunk in plan)
        return len(blocks)

    def _place_states(self, plan: Plan, host: dict[str, NDArray[np.int32]]) -> None:
        slots = [NULL_SLOT if slot is None else slot for chunk in plan for slot in chunk.slots or ()]
        counts = np.array([len(chunk.tokens) for chunk in plan], np.int32)
        host["state_table"][: len(slots)] = slots
        host["runs"][: 2 * len(plan)] = np.stack((counts.cumsum() - counts, counts), axis=1).ravel()
        host["tile_rows"][: self.tiles] = np.arange(len(plan)).repeat(-(-counts // QUERY_TILE) * (counts > 1))
        self._long_chunks = len(plan) - self.decodes

    def _place_samples(self, plan: Plan, host: dict[str, NDArray[np.int32]]) -> None:
        temperature, top_p, log_min_p = (
            host[name].view(np.float32) for name in ("temperature", "top_p", "log_min_p")
        )
        row, last = 0, -1
        for chunk in plan:
            last += len(chunk.tokens)
            sampling = chunk.request.sampling
            for choice in chunk.choices:
                host["last_tokens"][row], temperature[row] = last, 0
                if sampling.temperature >= MIN_TEMPERATURE:
                    temperature[row], top_p[row] = sampling.temperature, sampling.top_p
                    host["top_k"][row] = sampling.top_k
                    log_min_p[row] = math.log(sampling.min_p) if sampling.min_p else -math.inf
                    host["keys"][2 * row : 2 * row + 2] = sample_key(sampling.seed, choice.index, chunk.stop)
                row += 1
        self.samples = row
