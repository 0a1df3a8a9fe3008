"""Activations of 8 bits, with one scale a token that is found at run time."""

import torch
from torch.fx import Node

from ..._native import core
from ..kernel_choice import target_of
from .forecast import Forecast
from .joined_inputs import joined_input
from .launch import Launch
from .nodes import Order, row_readers, row_source, value
from .requantize import FEWEST_TOKENS_TO_REQUANTIZE, fallback, is_requantized

_STEP = 16  # of K
# Below this the weight's bytes are the whole cost.
FEWEST_TOKENS = 64
# For a lower N, a pass that rounds the input takes longer than it saves. This was timed on Hopper,
# and the other cards with 8 bits have about its ratio of arithmetic to bandwidth.
FEWEST_OUTPUTS = 1024
# A smaller input is still in the cache for its adapters. They run as the tokens of the small-M
# kernel, which reads the codes once for up to 32.
FEWEST_VALUES_FOR_LOWS = 2**25
_MOST_RANK_ON_CODES = 32


def activation_dtype(kind: str, device: torch.device) -> torch.dtype:
    """ValueError if the device has no such kernel."""
    dtype: torch.dtype = getattr(torch, core.activation_type(kind, target_of(device)))
    return dtype


def k_obstacle(size_k: int) -> str | None:
    if size_k > core.MAX_ROUNDED_N:
        return f"K={size_k} is over {core.MAX_ROUNDED_N}"
    return f"K={size_k} is no multiple of {_STEP}" if size_k % _STEP else None


class Rounding:
    """Which launches take 8 bits. `kind` is "fp8", "int8" or None."""

    def __init__(
        self, kind: str | None, launches: list[Launch], forecast: Forecast, order: Order
    ) -> None:
        self._kind, self._forecast, self._order = kind, forecast, order
        self._producers = {
            launch.results[0].past_copies().node: launch
            for launch in launches
            if kind and self._can_round(launch)
        }

    def producer(self, launch: Launch) -> Launch | None:
        """The launch that can round this one's input as it computes it."""
        return self._producers.get(launch.x) if self._reads_only_codes(launch) else None

    def _reads_only_codes(self, launch: Launch) -> bool:
        """Whether nothing needs the launch's input unrounded."""
        lows = [term.low for term in launch.terms] if self.has_lows_from_codes(launch) else []
        return row_readers(row_source(launch.x)) <= {*launch.linears, *lows}

    def has_lows_from_codes(self, launch: Launch) -> bool:
        """A second pass over a large input is much of an adapter's time, and 8 bits halve it."""
        x, terms = value(launch.x), launch.terms
        if self._kind != "fp8" or not 0 < sum(term.rank for term in terms) <= _MOST_RANK_ON_CODES:
            return False
        is_narrow = all(value(term.x).dtype == x.dtype for term in terms)
        is_large = isinstance(x.numel(), int) and x.numel() >= FEWEST_VALUES_FOR_LOWS
        return is_narrow and is_large and launch.norm is None

    def _can_round(self, launch: Launch) -> bool:
        """After the vendor's GEMM, an activation has a pass of its own that sees whole tokens."""
        return (
            launch.epilogue != "identity"
            and len(launch.results) == 1
            and not launch.has_operands
            and launch.results[0].past_copies().reshape is None
            and launch.weights[0].size_n <= core.MAX_ROUNDED_N
            and self._forecast.vendor_gemm(launch, None) is not None
        )

    def choose(self, launch: Launch) -> tuple[torch.dtype | None, str | None]:
        """The dtype of its activations, or else why they stay as they are."""
        if self._kind is None:
            return None, None
        x = value(launch.x)
        dtype = activation_dtype(self._kind, x.device)
        if obstacle := k_obstacle(launch.size_k) or self._why_no_gain(launch, dtype):
            return None, obstacle
        # Under dynamic=True, K may still be a symbol. This makes it a constant.
        if (size_k := int(x.shape[-1])) != launch.size_k:
            raise ValueError(f"the weight has K={launch.size_k}, but the input has K={size_k}")
        return dtype, None

    def _why_no_gain(self, launch: Launch, dtype: torch.dtype) -> str | None:
        if fallback(None, *map(value, launch.linears[0].args)):
            return None  # With 16 bits it would be dequantized, which takes longer still.
        if self._forecast.has_under(FEWEST_TOKENS, launch):
            return f"under {FEWEST_TOKENS} tokens gain nothing from 8 bits"
        if (
            is_requantized(launch.format, dtype)
            and target_of(value(launch.x).device) is not None
            and self._forecast.has_under(FEWEST_TOKENS_TO_REQUANTIZE, launch)
        ):
            return f"under {FEWEST_TOKENS_TO_REQUANTIZE} tokens gain less than requantizing costs"
        if sum(weight.size_n for weight in launch.weights) < (fewest := self._fewest(launch)):
            return f"under {fewest} outputs gain less than the rounding costs here"
        return None

    def parts(self, launch: Launch) -> list[Node]:
        """Those that are joined as its input is rounded."""
        joined = joined_input(launch, self._order)
        if not joined or not self._reads_only_codes(launch):
            return []
        is_regular = not any(width % _STEP for width in joined.widths)
        return joined.parts if is_regular and len(joined.parts) <= core.MAX_TOKEN_PARTS else []

    def _fewest(self, launch: Launch) -> int:
        """The outputs that pay for the rounding."""
        if (target := target_of(value(launch.x).device)) is None:
            return 0
        by_vendor = self._forecast.vendor_gemm(launch, None) is not None
        is_free = self.producer(launch) or launch.norm
        return FEWEST_OUTPUTS if target.family == "Hopper" or (by_vendor and not is_free) else 0
