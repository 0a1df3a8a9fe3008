"""For one token, a linear's kernel also computes the norm before it."""

from ..._native import core
from ..kernel_choice import target_of
from .eight_bits import k_obstacle
from .forecast import Forecast
from .launch import Launch, Norm
from .nodes import row_readers, value


def fuse_norms(launches: list[Launch], forecast: Forecast) -> None:
    norms = {
        launch: launch.norm
        for launch in launches
        if launch.norm
        and _has_one_token(launch, forecast)
        and _fits_kernel(launch.norm, launch.size_k)
    }
    linears = {linear for launch in norms for linear in launch.linears}
    for launch, norm in norms.items():
        # Any other reader would keep the norm's own kernel alive.
        if row_readers(norm.result) <= linears:
            launch.kernel_norm = norm


def _has_one_token(launch: Launch, forecast: Forecast) -> bool:
    is_on_gpu = target_of(value(launch.x).device) is not None
    return is_on_gpu and not launch.activations and forecast.has_under(2, launch)


def _fits_kernel(norm: Norm, size_k: int) -> bool:
    counts = [value(operand).numel() for operand in norm.reads[1:]]
    have_one_row = all(isinstance(count, int) and count == size_k for count in counts)
    is_held = size_k <= core.MAX_NORMALIZED_K and not k_obstacle(size_k)
    return have_one_row and is_held and len(counts) <= core.MAX_INPUT_NORM_STEPS
