"""What a second process, or another machine, still has to do, on the stand-in HIP runtime."""

import re

import pytest
from emulator.device_linear import Linear
from support.linear_case import LinearCase
from support.mutation import DOUBLED_SUMS

FPX = ("-m", "torch_fpx_backend", "cache")
TIME_A_LAYER = """
from torch_fpx_backend._native import core
from emulator.hip_client import Client
problem = ("fp6_e3m2", "float16", 64, [(16, False)])
Client().plan_timed(problem, 40, {"small_m": 1, "tiled": 2, "vendor_gemm": 2})
print(*(core.activity().get(name, [0])[0] for name in ("compiled", "checked", "timed")))
"""


def work(stand_in):
    """How many kernels a new process compiles and checks, and how many timings it makes."""
    result = stand_in.run("-c", TIME_A_LAYER)
    assert [line for line in result.stderr.splitlines() if "so far" not in line] == []
    return [*map(int, result.stdout.split())]


def test_a_second_process_does_nothing_and_an_importer_only_checks(stand_in, tmp_path):
    assert [work(stand_in), work(stand_in)] == [[3, 3, 1], [0, 0, 0]]
    stand_in.run(*FPX, "export", tmp_path / "archive")
    stand_in.cache = tmp_path / "of another machine"
    stand_in.run(*FPX, "import", tmp_path / "archive")
    assert work(stand_in) == [0, 1, 0]


@pytest.mark.slow
def test_the_warning_of_a_failed_check_names_the_way_to_repeat_it(stand_in, capfd):
    def checks():
        before = len(stand_in.calls("hipFree"))
        case = LinearCase("fp6_e3m2", "float16", 40, [40], 200)
        Linear(stand_in.connect(), case=case).launch()
        stand_in.close()
        return len(stand_in.calls("hipFree")) > before

    stand_in.mutate(*DOUBLED_SUMS, kernel="tiled")
    assert [checks(), checks()] == [True, False]
    advice = re.search("`fpx cache (.*?)` has it checked again", capfd.readouterr().err)
    assert stand_in.run(*FPX, *advice[1].split()).stdout.startswith("Removed 1 file")
    assert checks()
