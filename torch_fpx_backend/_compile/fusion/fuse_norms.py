"""For a token or two, a linear's kernel also computes the norm before it."""

from ..._native import core
from ..kernel_choice import target_of
from .eight_bits import k_obstacle
from .forecast import Forecast
from .launch import Launch, Norm
from .nodes import Order, row_readers, value
from .recognize_norm import recognize_norm

# Every block of the kernel repeats the norm's work for each token.
_MOST_TOKENS = 2


def fuse_norms(launches: list[Launch], order: Order, forecast: Forecast) -> None:
    norms = {
        launch: norm
        for launch in launches
        if _has_few_tokens(launch, forecast)
        and (norm := recognize_norm(launch, order))
        and _fits_kernel(norm, launch.size_k)
    }
    linears = {linear for launch in norms for linear in launch.linears}
    for launch, norm in norms.items():
        # Any other reader would keep the norm's own kernel alive.
        if row_readers(norm.result) <= linears:
            launch.norm = norm


def _has_few_tokens(launch: Launch, forecast: Forecast) -> bool:
    is_on_gpu = target_of(value(launch.x).device) is not None
    return is_on_gpu and not launch.activations and forecast.has_under(_MOST_TOKENS + 1, launch)


def _fits_kernel(norm: Norm, size_k: int) -> bool:
    counts = [value(operand).numel() for operand in norm.reads[1:]]
    have_one_row = all(isinstance(count, int) and count == size_k for count in counts)
    return have_one_row and len(counts) <= core.MAX_INPUT_NORM_STEPS and not k_obstacle(size_k)
