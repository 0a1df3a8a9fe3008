"""wgmma reads its weights from registers after it is issued, and ptxas lets code overwrite them.

Such a race shows only at times on a GPU, so this follows every path through the instructions.
"""

import random
import re

import pytest
from support.mutation import mutate

from torch_fpx_backend._cli.isa_report import disassemble
from torch_fpx_backend._native import core

pytestmark = pytest.mark.usefixtures("nvrtc", "nvdisasm")

HOPPER = core.Target("sm_90")
INSTRUCTION = re.compile(r"\*/\s+(@\S+\s+)?(\S+)\s*(.*?)\s*;")
WEIGHTS = [
    *((format, "") for format in ("fp6_e3m2", "int4_g128_zp", "int4_g16_zp", "mxfp4", "nvfp4")),
    ("fp6_e3m2", "float8_e4m3fn"),
    ("fp8_e4m3", "float8_e4m3fn"),
    ("int8", "int8"),
]


def parse(listing):
    """Each instruction's predicate, name and operands, and the place of each label."""
    instructions, labels = [], {}
    for line in listing.splitlines():
        if line.startswith(".L_"):
            labels[line.strip(": ")] = len(instructions)
        elif found := INSTRUCTION.search(line):
            instructions.append(found.groups())
    return instructions, labels


def registers(operand, count):
    found = re.match(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def written_by(name, operands):
    if name.startswith(("SHFL", "LOP3")):
        operands = re.sub(r"^P\w, ", "", operands)
    is_pair = re.search(r"\.64|\.WIDE|^CS2R$", name)
    return registers(operands, 4 if ".128" in name else 2 if is_pair else 1)


def races(source):
    """The instructions that write a register which a product in flight may still read."""
    instructions, labels = parse(disassemble(core.build(source).entry))
    assert any("GMMA" in name for _, name, _ in instructions)
    found, seen = set(), set()
    # The last group of products is the one that is not committed yet.
    waiting = [(0, (frozenset(),))]
    while waiting:
        if (state := waiting.pop()) in seen:
            continue
        seen.add(state)
        place, groups = state
        predicate, name, operands = instructions[place]
        if written_by(name, operands) & frozenset().union(*groups):
            found.add(f"{name} {operands}")
        if "GMMA" in name:
            groups = (*groups[:-1], groups[-1] | registers(operands.split(", ")[1], 4))
            groups += (frozenset(),) * ("gsb0" in operands)
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split(", ")[1], 16) :]
        elif name.startswith("BRA"):
            waiting.append((labels[re.search(r"\.L_\w+", operands)[0]], groups))
        ends = name == "EXIT" or (name == "BRA" and "," not in operands)
        if predicate or not ends:
            waiting.append((place + 1, groups))
    return found


@pytest.mark.parametrize("sizes", [(16, 32, 64), (128, 160, 256)], ids=["few", "many"])
@pytest.mark.parametrize(("format", "input"), WEIGHTS)
def test_no_weight_is_overwritten_before_its_product(format, input, sizes):
    pick = random.Random(f"{format} {input} {sizes}")
    dtype = pick.choice(["float16", "bfloat16"])
    problems = [
        core.Problem(format, dtype, 4096, [(4096, True)] * count, epilogue, input)
        for count, epilogue in [(1, "identity"), (2, "geglu")]
    ]
    # A GLU of 8-bit weights has no room for many tokens.
    problem, config = pick.choice(
        [
            (problem, config)
            for problem in problems
            for config in core.warpgroup_configs(problem, HOPPER, max(sizes))
            if config.block_m in sizes
        ]
    )
    assert not races(core.emit_warpgroup(problem, config, HOPPER))


def test_a_loop_of_one_chunk_is_seen_to_race():
    problem = core.Problem("fp6_e3m2", "float16", 4096, [(4096, True)], "identity", "float8_e4m3fn")
    source = core.emit_warpgroup(problem, core.WarpgroupConfig(16, 1, 4, 1), HOPPER)
    text = mutate(source.text, "static_assert(kBatchSlices <", "static_assert(kBatchSlices <=")
    source.text = mutate(text, "kBatchSlices = 2", "kBatchSlices = 4")
    assert races(source)
