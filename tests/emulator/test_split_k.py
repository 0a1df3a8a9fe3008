"""Split-K across blocks in the emulator, against float64."""

import pytest
from emulator.fused_cases import FAMILIES, KINDS, run
from support.linear_case import WrongResult
from support.sampling import sampled
from support.split_k import FEATURES, split_case

from torch_fpx_backend._native import core


@pytest.mark.parametrize(("target", "feature", "kind"), sampled(FAMILIES, FEATURES, KINDS, turns=1))
def test_the_splits_add_up(emulator, target, feature, kind):
    case, source = split_case(kind, feature, core.Target(target))
    assert source.schedule(case.tokens).scratch_bytes > 0
    case.check(run(emulator, case, source)[0])


def test_the_splits_of_a_weight_in_place_add_up(emulator):
    case, source = split_case("small_m", "other inputs", core.Target("gfx942"))
    assert "packing" in dict(source.properties)
    case.check(run(emulator, case, source)[0])


def test_a_lost_split_is_noticed(emulator):
    case, source = split_case("small_m", "plain", core.Target("gfx1100"))
    with pytest.raises(WrongResult):
        case.check(run(emulator, case, source, ("int split = 1;", "int split = 2;"))[0])
