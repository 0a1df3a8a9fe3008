"""The instruction set is chosen once, so each runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from torch_fpx_backend._native import core

SETS = ["portable", "avx2", "avx512"]
PROGRAM = """
import torch
from reference import ALL_FORMATS, MAIN_FORMATS, random_case
from torch_fpx_backend._native import core

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
for format in ALL_FORMATS:
    case = random_case(format, 77, 331, torch.float32, "cpu")
    torch.testing.assert_close(case.layer.dequantize().double(), case.weight, rtol=2**-22, atol=0)
    for tokens in (1, 2, 3, 4, 5, 6, 7, 17) if format in MAIN_FORMATS else (1, 7):
        case.check(torch.randn(tokens, 331))
print(core.cpu_instruction_set())
"""


@pytest.mark.parametrize("name", SETS)
def test_each_instruction_set_matches_float64(name):
    if SETS.index(name) > SETS.index(core.cpu_instruction_set()):
        pytest.skip(f"needs a processor with {name}")
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "ATEN_CPU_CAPABILITY": name.replace("portable", "default"),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
    )
    assert result.stdout == f"{name}\n", result.stderr
