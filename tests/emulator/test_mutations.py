"""The emulator catches bugs that are put into the real kernels."""

import pytest
from emulator.fused_cases import run
from emulator.launch import KernelFault
from support.linear_case import LinearCase, WrongResult
from support.mutation import DOUBLED_SUMS


def verify(emulator, target, kind, mutation):
    case = LinearCase("fp6_e3m2", "float16", 13, [21], 328)
    outputs, conflicts = run(emulator, case, case.emit(kind, target), mutation)
    case.check(outputs)
    return conflicts


@pytest.mark.parametrize(
    ("target", "mutation"),
    [
        ("gfx1100", ("2 * i + lane / 16", "lane / 16 * 8 + i")),
        ("gfx1201", ("lane / 16 * 8 + i", "2 * i + lane / 16")),
        ("gfx942", ("lane / 16 * 4 + i", "4 * i + lane / 16")),
        ("gfx90a", ("kFlushesSubnormals = true", "kFlushesSubnormals = false")),
        ("gfx1030", DOUBLED_SUMS),
    ],
    ids=["RDNA4's layout", "RDNA3's layout", "MFMA layout", "subnormal weights", "doubled sums"],
)
def test_a_wrong_result(emulator, target, mutation):
    with pytest.raises(WrongResult):
        verify(emulator, target, "small_m", mutation)


FAULTS = {
    "half-waves that differ": (
        "small_m",
        ("*vector_at(lane % 16, 0, 1)", "*vector_at(lane / 2, 0, 1)"),
        "half-waves",
    ),
    "no barrier in the main loop": (
        "tiled",
        ("      if constexpr (!kBarrierKeepsLoadsInFlight) sync_block();\n    });", "});"),
        "uninitialised LDS|no block barrier",
    ),
    "one buffer": ("tiled", ("(index & 1) *", "0 *"), "LDS race"),
    "no wave barrier after a round": (
        "small_m",
        ("    sync_wave();\n  }", "  }"),
        "read with no wave barrier",
    ),
    "tokens past the last": (
        "tiled",
        ("kVectors, block.last_token)", "kVectors, block.last_token + 1)"),
        "out of bounds: a read",
    ),
    "half of the activations staged": (
        "small_m",
        ("   SharedX::store(", "   if (i % 2 == 0) SharedX::store("),
        "uninitialised LDS",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault(emulator, name):
    kind, mutation, message = FAULTS[name]
    with pytest.raises(KernelFault, match=message):
        verify(emulator, "gfx1100", kind, mutation)


def test_bank_conflicts_without_the_swizzle(emulator):
    conflicts = verify(emulator, "gfx1100", "tiled", ("index ^ (", "index ^ 0 * ("))
    assert any(each.instruction == "ds_read_b128" and each.main_loop_cycles for each in conflicts)
