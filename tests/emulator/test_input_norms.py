"""The small-M kernel's norm on every AMD family, against float64."""

import pytest
from emulator.fused_cases import FAMILIES, run, verify
from support.input_norms import NORMS, norm_case
from support.linear_case import WrongResult

from torch_fpx_backend._native import core


@pytest.mark.parametrize("target", FAMILIES[:6])
def test_a_norm_comes_first(emulator, target):
    seed = FAMILIES.index(target)
    verify(emulator, norm_case([*NORMS][seed % 4], [2, 1, 5][seed % 3]), "small_m", target)


def test_each_split_of_k_finds_the_whole_moments_of_each_token(emulator):
    case, config = norm_case("rms multiply", 2), core.SmallMConfig(4, 1, 2, 2, split_k=3)
    verify(emulator, case, "small_m", "gfx942", config)
    mutation = ("if (token > lane / kTokenLanes) continue;", "")
    with pytest.raises(WrongResult):
        case.check(run(emulator, case, case.emit("small_m", "gfx942", config), mutation)[0])
