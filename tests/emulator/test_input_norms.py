"""The small-M kernel's norm on every AMD family, against float64."""

import pytest
from emulator.fused_cases import FAMILIES, run, verify
from emulator.launch import KernelFault
from support.input_norms import NORMS, norm_case


@pytest.mark.parametrize("target", FAMILIES[:6])
def test_a_norm_comes_first(emulator, target):
    seed = FAMILIES.index(target)
    verify(emulator, norm_case([*NORMS][seed % 4], [2, 1, 5][seed % 3]), "small_m", target)


def test_the_token_is_whole_before_any_wave_reads_it(emulator):
    case = norm_case("layer multiply add", 1)
    mutation = ("= vector;\n    });\n    sync_block();", "= vector;\n    });")
    with pytest.raises(KernelFault, match=r"race|uninitialized"):
        run(emulator, case, case.emit("small_m", "gfx942"), mutation)
