"""What the loader and the runner ask of every sublayer that caches a row for each token."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from p2pkv.models.layers.settings import LayerSettings
from p2pkv.models.layers.sublayer import Sublayer
from p2pkv.models.sublayer_configs import SublayerConfig
from p2pkv.ops.attention_plan import AttentionPlanner
from p2pkv.ops.quantized import FP8


class PagedAttention(Sublayer):
    def __init__(self, settings: LayerSettings, config: SublayerConfig) -> None:
        super().__init__(config)
        self._ops = settings.ops
        # The keys' and the values'. A worker with unquantized KV needs them too, for transfers to fp8.
        self.kv_scales = torch.ones(2, device=settings.device)
        self._cache_scales = self.kv_scales if settings.has_fp8_kv else None
        self._cache_dtype = str(FP8 if settings.has_fp8_kv else settings.dtype).removeprefix("torch.")

    def set_kv_scales(self, key_scale: float, value_scale: float) -> None:
        self.kv_scales.copy_(torch.tensor([key_scale, value_scale]))

    def largest_key_bias(self) -> float:
        """On this rank. It is 0 if a norm follows the bias."""
        return 0

    def run_own_products(self, token_counts: Sequence[int]) -> None:
        """For the warm-up: launch any matrix products outside its `linears`, at each of these sizes."""

    @abstractmethod
    def planner(self, block_size: int) -> AttentionPlanner | None:
        """What makes the plan for its cache group's steps, or None if the backend needs no plan."""
