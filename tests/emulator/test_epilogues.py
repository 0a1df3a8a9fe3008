"""Epilogues and 8-bit activations of every AMD family in the emulator, against float64."""

import random

import pytest
import torch
from emulator.fused_cases import DTYPES, FAMILIES, KINDS, run, verify
from emulator.launch import Kernel
from support.linear_case import ACTIVATIONS, FP8_FORMATS, LinearCase, format_for
from support.sampling import sampled
from support.vendor_kernels import epilogue_fields

from torch_fpx_backend._native import core

FP8_TARGETS = ["gfx1201", "gfx942", "gfx950"]
INT8_TARGETS = [*FP8_TARGETS, "gfx90a", "gfx1030", "gfx1100"]


def random_epilogue_case(pick, format, epilogue, input="", depth=200):
    rows = [pick.choice([40, 37])] * (2 if "glu" in epilogue else 1)
    extras = {"gates": pick.choice([0, 1, 3]), "residual": pick.random() < 0.7}
    return LinearCase(format, pick.choice(DTYPES), 21, rows, depth, epilogue, input, **extras)


@pytest.mark.parametrize(
    ("epilogue", "target", "kind"), sampled(["identity", *ACTIVATIONS], FAMILIES, KINDS, turns=1)
)
def test_in_the_fused_kernels(emulator, epilogue, target, kind):
    pick = random.Random(f"{epilogue} {target} {kind}")
    verify(emulator, random_epilogue_case(pick, "fp6_e3m2", epilogue), kind, target)


@pytest.mark.parametrize(("epilogue", "target"), sampled([*ACTIVATIONS][2:4], FAMILIES, turns=1))
def test_as_a_kernel_of_its_own(emulator, epilogue, target):
    rows = [40 if epilogue == "geglu" else 37] * (2 if "glu" in epilogue else 1)
    case = LinearCase("fp6_e3m2", "float16", 21, rows, 64, epilogue, gates=3, residual=True)
    sums = [segment.expected(case.x).detach().half() for segment in case.segments]
    outputs = case.poisoned_outputs()
    fields = epilogue_fields(case, sums, outputs[0])
    source = core.emit_epilogue(case.problem, 0, core.Target(target))
    emulator.launch(Kernel.generated(source), source.grid(outputs[0].numel()), fields, ["out"])
    case.check(outputs, rounds_sums=True)


def test_the_most_segments(emulator):
    rows = [random.Random(i).randint(1, 20) for i in range(core.MAX_SEGMENTS)]
    verify(emulator, LinearCase("fp6_e3m2", "float16", 2, rows, 40), "small_m", "gfx1100")


@pytest.mark.parametrize("kind", KINDS)
def test_concatenated_products(emulator, kind):
    case = LinearCase("fp6_e3m2", "float16", 21, [48, 16, 32], 72, concatenates=True)
    verify(emulator, case, kind, "gfx1201")


def verify_bytes(emulator, kind, format, target):
    pick = random.Random(f"{format} {target}")
    input = core.activation_type(kind, core.Target(target))
    epilogue = pick.choice(["identity", "geglu"])
    case = random_epilogue_case(pick, format, epilogue, input, pick.choice([384, 400]))
    verify(emulator, case, "tiled", target)


@pytest.mark.parametrize("target", FP8_TARGETS)
def test_each_fp8_instruction(emulator, target):
    verify_bytes(emulator, "fp8", "fp6_e2m3", target)


@pytest.mark.parametrize(("format", "target"), sampled(FP8_FORMATS, FP8_TARGETS, turns=1))
def test_fp8_activations(emulator, format, target):
    verify_bytes(emulator, "fp8", format, target)


@pytest.mark.parametrize("target", INT8_TARGETS)
def test_int8_activations(emulator, target):
    verify_bytes(emulator, "int8", "int8", target)


@pytest.mark.parametrize(("kind", "target"), [("fp8", "gfx950"), ("int8", "gfx1100")])
def test_the_widest_8_bit_tile(emulator, kind, target):
    """It has a partial second block along M and N, and a partial last stage."""
    input, format = core.activation_type(kind, core.Target(target)), format_for(kind, "fp6_e2m3")
    large = core.Problem(format, "float16", 4096, [(4096, True)], input=input)
    config = core.tiled_configs(large, core.Target(target))[0]
    size_n = config.waves * config.n_tiles * core.TILE_N + 8
    case = LinearCase(format, "float16", config.block_m + 3, [size_n], 272, input=input)
    verify(emulator, case, "tiled", target, config)


def test_a_stage_shorter_than_the_f8f6f4_instruction_is_refused():
    problem = core.Problem("fp6_e2m3", "float16", 4096, [(4096, True)], input="float8_e4m3fn")
    config = core.TiledConfig(block_m=64, n_tiles=1, waves=4, stage_steps=2)
    assert core.emit_tiled(problem, config, core.Target("gfx1201")).text
    with pytest.raises(ValueError, match="does not fit gfx950"):
        core.emit_tiled(problem, config, core.Target("gfx950"))


def test_a_nan_code_stays_one_where_fp8_has_no_negative_zero(emulator):
    case = LinearCase("fp8_e4m3", "float16", 3, [16], 128, input="float8_e4m3fnuz")
    codes = torch.full((16, 128), 0x80, dtype=torch.uint8)
    codes[1, 5], codes[2, 77] = 0x7F, 0xFF
    case.segments[0].layer.codes.data = torch.ops.fpx.pack(codes, None, "fp8_e4m3")
    source = case.emit("tiled", "gfx942")
    (out,), _ = run(emulator, case, source)
    assert out.isnan().tolist() == [[row in (1, 2) for row in range(16)]] * 3
