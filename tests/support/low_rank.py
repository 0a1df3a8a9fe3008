"""Random problems with low-rank terms, for the emulator, the op and a GPU."""

import random

from support.linear_case import LinearCase, format_for
from support.reference import MAIN_FORMATS

from torch_fpx_backend._native import core

FEATURES = ["segments", "gated", "gate and residual", "groups"]


def low_rank_case(feature, tokens, seed, target=None, activations=None):
    """Few of the ranks fill a slice. N is a multiple of 8 only if `seed` is even."""
    pick = random.Random(f"{feature} {tokens} {seed}")
    size_n = pick.choice([24, 72, 136]) + seed % 2 * 3
    first, second = pick.sample([16, 32, 48, 112, 272], 2)
    format, rows, options = pick.choice(MAIN_FORMATS), [size_n], {"ranks": [first]}
    if feature == "segments":
        rows, options = [size_n, 8, 40], {"ranks": [first, 0, second]}
    elif feature == "gated":
        rows, options = [size_n] * 2, {"ranks": [first, second], "epilogue": "swiglu"}
    elif feature == "gate and residual":
        options |= {"epilogue": "gelu", "gates": 1, "residual": True}
    else:
        format = pick.choice(["int4_g32_zp", "mxfp4"])
    if activations:
        format = format_for(activations, "fp6_e2m3")
        options["input"] = core.activation_type(activations, target)
    dtype = pick.choice(["float16", "bfloat16"])
    return LinearCase(format, dtype, tokens, rows, pick.choice([384, 400]), **options)
