"""CDNA's direct loads to LDS and ping-pong waves, and the order of blocks and of K."""

import pytest
from emulator.fused_cases import KINDS, run, verify
from emulator.launch import KernelFault
from support.linear_case import LinearCase, WrongResult
from support.sampling import sampled
from support.tiled_loops import FEATURES, loop_cases

from torch_fpx_backend._native import core

CDNA = ["gfx90a", "gfx942", "gfx950"]
COPYING = [feature for feature in FEATURES if feature != "uneven K"]


@pytest.mark.parametrize(("target", "feature"), sampled(CDNA, COPYING, turns=2))
def test_direct_loads(emulator, target, feature):
    def copies(sizes):
        return ("copy_stages" in sizes and sizes["block_m"] != 128) or "ping_pong" in sizes

    cases = [*loop_cases(feature, core.Target(target), where=copies)]
    assert cases or feature == "other format", "only small groups rule them out"
    for case, source in cases:
        outputs, conflicts = run(emulator, case, source)
        case.check(outputs)
        assert [str(conflict) for conflict in conflicts if conflict.main_loop_cycles] == []


MUTATIONS = {
    "a wait that ends too soon": ("<kStages - 2, Copier", "<kStages - 1, Copier", "in flight"),
    "no wait at the end": ("<0, Copier", "<1, Copier", "in flight"),
    "no wait for LDS": ("__builtin_amdgcn_s_waitcnt(0xC07F);", "", "no release fence"),
    "a half that stays behind": ("if (!is_behind)", "if (false)", "LDS race|divergent barrier"),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_emulator_sees_a_race(emulator, name):
    *mutation, message = MUTATIONS[name]
    case = LinearCase("fp6_e2m3", "float16", 5, [24], 384)
    config = core.TiledConfig(64, 1, 8, 4, copy_stages=3, ping_pong=True)
    with pytest.raises(KernelFault, match=message):
        run(emulator, case, case.emit("tiled", "gfx950", config), mutation)


def test_the_weights_must_be_transposed_on_gfx950(emulator):
    case = LinearCase("fp6_e2m3", "float16", 5, [24], 128)
    source = case.emit("tiled", "gfx950", core.TiledConfig(64, 1, 4, 4, copy_stages=2))
    with pytest.raises(WrongResult):
        case.check(run(emulator, case, source, ("if (i & 2) continue;", "continue;"))[0])


@pytest.mark.parametrize(
    ("target", "format", "size_k", "config"),
    [
        ("gfx1100", "fp6_e2m3", 256, (64, 1, 4, 4, 2)),
        ("gfx942", "fp6_e2m3", 264, (64, 1, 4, 4, 2)),
        ("gfx942", "fp6_e2m3", 256, (64, 1, 4, 4, 2, True)),
        ("gfx950", "int4_g16", 256, (64, 1, 4, 4, 2)),
    ],
    ids=["no such load", "nothing to fill with zeros", "too few waves", "groups of one step"],
)
def test_direct_loads_are_refused_where_they_would_be_wrong(target, format, size_k, config):
    problem = core.Problem(format, "float16", size_k, [(64, False)])
    with pytest.raises(ValueError, match="does not fit"):
        core.emit_tiled(problem, core.TiledConfig(*config), core.Target(target))


@pytest.mark.parametrize("split_k", [1, 2])
def test_every_tile_has_a_block_when_they_are_numbered_for_chiplets(emulator, split_k):
    """Eleven blocks along N make a last strip that is narrower."""
    case = LinearCase("fp6_e2m3", "float16", 35, [11 * 32 - 8], 256)
    verify(emulator, case, "tiled", "gfx942", core.TiledConfig(16, 1, 2, 4, split_k=split_k))


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_blocks_start_at_different_k_where_2048_divides_it(emulator, kind, split_k):
    case = LinearCase("fp6_e2m3", "float16", 3, [88], 2048)
    config = core.TiledConfig(32, 1, 2, 4, copy_stages=2 * (split_k == 1), split_k=split_k)
    if kind == "small_m":
        config = core.SmallMConfig(4, 1, 2, 2, split_k=split_k)
    assert "kStaggerTiles = 8" in case.emit(kind, "gfx942", config).text
    verify(emulator, case, kind, "gfx942", config)
