"""Random problems whose blocks split K, for the emulator and for a GPU."""

import random

from support.configs import config_sizes
from support.eight_bits import FAMILIES
from support.in_place import FUSED_KINDS, shape_for
from support.linear_case import FP8_FORMATS, LinearCase, format_for
from support.reference import MAIN_FORMATS, OTHER_FORMATS

from torch_fpx_backend._native import core

FEATURES = ["plain", "segments", "gated", "gate and residual", "other inputs"]


def split_case(kind, feature, target, seed=0):
    """Returns a LinearCase and its kernel. Few of the splits divide K's tiles."""
    pick = random.Random(f"{kind} {feature} {target.name} {seed}")
    split_k, dtype = pick.choice([2, 3, 5]), pick.choice(["float16", "bfloat16"])
    size_k = 16 * pick.randint(8 * split_k, 100) + pick.choice([0, 0, 3])
    size_m, size_n = pick.randint(1, 40), pick.choice([24, 37, 72])
    format, rows, options = pick.choice([*MAIN_FORMATS, *OTHER_FORMATS]), [size_n], {}
    eight_bits = [each for each, families in FAMILIES.items() if target.family in families]
    if feature == "segments":
        rows = [size_n, 8, 19]
    elif feature == "gated":
        rows, options = [size_n] * 2, {"epilogue": "swiglu"}
    elif feature == "gate and residual":
        options = {"epilogue": "gelu", "gates": size_m, "residual": True}
    elif feature == "other inputs" and kind == "small_m":
        packing = pick.choice([*FUSED_KINDS])
        size_n, size_k = shape_for(packing, size_n, size_k)
        format, rows = f"in place {packing}", [size_n]
    elif feature == "other inputs" and eight_bits:
        activations = pick.choice(eight_bits)
        format = format_for(activations, pick.choice(FP8_FORMATS))
        options = {"input": core.activation_type(activations, target)}
        size_k -= size_k % 16
    case = LinearCase(format, dtype, size_m, rows, size_k, **options)

    if kind == "small_m":
        block_m = core.choose_small_m_config(case.problem, target, size_m).block_m
        config = core.SmallMConfig(block_m, 1, 2, 2, split_k=split_k)
        return case, core.emit_small_m(case.problem, config, target)
    shape = pick.choice(core.tiled_configs(case.problem, target))
    sizes = config_sizes(shape)
    return case, core.emit_tiled(case.problem, core.TiledConfig(**sizes, split_k=split_k), target)
