"""Checks and timings, within one process."""

import copy
import gc
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torch_fpx_backend import _timing

from .contenders import Forward
from .results import Machine, Reading

# Of the largest output. It has room for peers that add partial sums in 16 bits.
TOLERANCE = 0.02
_REPLAY_US = 3000
_AGREEMENT = 0.02
_MOST_TIMINGS = 5


def checked_error(out: Tensor, x: Tensor, weight: Tensor) -> float:
    """The worst element's error, as a share of the largest output."""
    expected = x.float() @ weight.float().T
    if (out.shape, out.dtype) != (expected.shape, x.dtype):
        raise ValueError(f"the result is wrong: it is {out.dtype} of shape {list(out.shape)}")
    largest = expected.norm(math.inf)
    error = float(expected.sub_(out).norm(math.inf) / largest)
    if not error <= TOLERANCE:
        raise ValueError(f"the result is wrong by {error:.2g} of the largest output")
    return error


def _time_once_each(calls: Sequence[_timing.Call]) -> float:
    """The µs a call. Idle calls keep time_in_graph from repeating a few slow ones."""
    padded = [*calls, *[lambda: None] * (_timing._CALLS_A_GRAPH - len(calls))]
    return _timing.time_in_graph(padded) * len(padded) / len(calls)


def steady_us(calls: Sequence[_timing.Call]) -> tuple[float, bool]:
    """Times again until two in a row agree: a worker that compiles also launches a few kernels."""
    fitting = math.ceil(_REPLAY_US / _time_once_each(calls[:1]))
    whole_rounds = [*calls] * math.ceil(_timing._CALLS_A_GRAPH / len(calls))
    calls = whole_rounds[:fitting]
    times = [_time_once_each(calls)]
    while len(times) < _MOST_TIMINGS:
        times.append(_time_once_each(calls))
        if math.isclose(times[-1], times[-2], rel_tol=_AGREEMENT):
            return min(times[-2:]), True
    return min(times), False


class Rotation:
    """Enough copies of a layer that none is still in a cache when its turn comes again."""

    def __init__(self, forward: Forward) -> None:
        # Each library hides its tensors in its own way, but the allocator sees them all.
        gc.disable()
        try:
            before = self._allocated()
            self.copies = [copy.deepcopy(forward)]
            self.weight_bytes = self._allocated() - before
        finally:
            gc.enable()
        if self.weight_bytes <= 0:
            raise RuntimeError("a copy of the layer has no weights of its own")
        count = min(_timing._MAX_COPIES, math.ceil(_timing._ROTATED_BYTES / self.weight_bytes))
        self.copies += [copy.deepcopy(forward) for _ in range(count - 1)]

    @staticmethod
    def _allocated() -> int:
        return int(torch.cuda.memory_stats()["requested_bytes.all.current"])

    def time(self, x: Tensor) -> Reading:
        us, steady = steady_us([partial(forward, x) for forward in self.copies])
        return Reading(us, steady, self.weight_bytes)


def measure_machine(dtype: torch.dtype) -> Machine:
    values = torch.randn(2**28, device="cuda")
    read_us, _ = steady_us([values.sum])
    side = 8192
    x, weight = torch.randn(2, side, side, device="cuda", dtype=dtype)
    gemm_us, _ = steady_us([partial(torch.nn.functional.linear, x, weight)])
    return Machine(
        torch.cuda.get_device_name(),
        str(torch.__version__),
        values.nbytes / read_us * 1e6,
        2 * side**3 / gemm_us * 1e6,
    )
