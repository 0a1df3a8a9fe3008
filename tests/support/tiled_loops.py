"""Random problems for each config of the tiled kernel, for the emulator and for a GPU."""

import random

import pytest
from support.configs import config_sizes
from support.eight_bits import FAMILIES
from support.linear_case import FP8_FORMATS, LinearCase, format_for
from support.reference import MAIN_FORMATS, OTHER_FORMATS

from torch_fpx_backend._native import core

FEATURES = ["plain", "other format", "gated", "gate and residual", "uneven K", "fp8", "int8"]
FEATURES += ["nested scales"]


def loop_cases(feature, target, seed=0, where=lambda sizes: True):
    """Yields a LinearCase and its kernel, with a partial second block along M and N.

    K ranges from fewer tiles than a ring holds to more.
    """
    pick = random.Random(f"{feature} {target.name} {seed}")
    dtype, format = pick.choice(["float16", "bfloat16"]), "fp6_e2m3"
    size_k, operands, options = core.TILE_K * pick.choice([1, 2, 3, 5]), 1, {}
    if feature == "other format":
        format = pick.choice([*MAIN_FORMATS, *OTHER_FORMATS])
    elif feature == "nested scales":
        format = "nf4_dq"
    elif feature == "gated":
        operands, options = 2, {"epilogue": "geglu"}
    elif feature == "gate and residual":
        options = {"epilogue": "silu", "gates": 1, "residual": True}
    elif feature == "uneven K":
        size_k += pick.choice([8, 72])
    elif feature in FAMILIES:
        if target.family not in FAMILIES[feature]:
            pytest.skip(f"needs a GPU that multiplies {feature}")
        format = format_for(feature, pick.choice(FP8_FORMATS))
        options = {"input": core.activation_type(feature, target)}

    def case_of(size_m, size_n):
        return LinearCase(format, dtype, size_m, [size_n] * operands, size_k, **options)

    for config in core.tiled_configs(case_of(1, 8).problem, target):
        if where(sizes := config_sizes(config)):
            case = case_of(config.block_m + 3, sizes["waves"] * sizes["n_tiles"] * core.TILE_N + 8)
            yield case, core.emit_tiled(case.problem, config, target)
