"""Low-rank terms in every AMD family's fused kernels, against float64."""

import pytest
from emulator.fused_cases import FAMILIES, KINDS, run, verify
from support import eight_bits
from support.configs import config_sizes
from support.linear_case import WrongResult
from support.low_rank import FEATURES, low_rank_case
from support.sampling import sampled

from torch_fpx_backend._native import core


@pytest.mark.parametrize(("target", "feature", "kind"), sampled(FAMILIES, FEATURES, KINDS, turns=2))
def test_the_term_is_added_before_the_epilogue(emulator, target, feature, kind):
    seed = FAMILIES.index(target)
    tokens = [1, 7, 19][seed % 3] if kind == "small_m" else 67
    verify(emulator, low_rank_case(feature, tokens, seed), kind, target)


@pytest.mark.parametrize(
    ("target", "activations", "feature"),
    [
        ("gfx1030", "int8", "gated"),
        ("gfx1100", "int8", "segments"),
        ("gfx1201", "fp8", "segments"),
        ("gfx942", "fp8", "gate and residual"),
        ("gfx950", "fp8", "gated"),
    ],
)
def test_the_term_keeps_16_bits_beside_8_bit_activations(emulator, target, activations, feature):
    assert core.Target(target).family in eight_bits.FAMILIES[activations]
    case = low_rank_case(feature, 35, 0, core.Target(target), activations)
    verify(emulator, case, "tiled", target)


@pytest.mark.parametrize("kind", KINDS)
def test_only_one_split_of_k_adds_it(emulator, kind):
    case = low_rank_case("segments", 16, 1)
    sizes = config_sizes(core.tiled_configs(case.problem, core.Target("gfx942"))[-1])
    config = core.TiledConfig(**sizes, split_k=3)
    if kind == "small_m":
        config = core.SmallMConfig(16, 1, 2, 2, split_k=2)
    verify(emulator, case, kind, "gfx942", config)
    with pytest.raises(WrongResult):
        case.check(run(emulator, case, case.emit(kind, "gfx942", config), ("if (adds)", ""))[0])
