"""A new process checks its kernels, though a wrong binary is in the cache, and times its paths."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.mutation import DOUBLED_SUMS, DOUBLED_WEIGHTS, NEGATED_VALUES, mutate

from torch_fpx_backend._compile.kernel_choice import _PATH_NAMES, gpu_of
from torch_fpx_backend._native import core

PROGRAM = """
import logging, sys, torch
import torch_fpx_backend as fpx
from support.reference import nearest_code, random_case, value_table

logging.basicConfig()
logging.getLogger("torch_fpx_backend").setLevel("INFO")
torch.manual_seed(0)
tokens, torch_is_deterministic = map(int, sys.argv[1:])
torch.use_deterministic_algorithms(bool(torch_is_deterministic), warn_only=True)
case = random_case("nvfp4", 136, 264, torch.float16, "cuda")
x = torch.randn(tokens, 264, dtype=torch.float16, device="cuda")
out = case.layer(x)
assert ((out - case.expected(x)).abs() <= case.allowance(x, exact_weights=False)).all()
codes = fpx.encode(x, "nvfp4")
assert torch.equal(codes, nearest_code(x, "nvfp4"))
assert torch.equal(fpx.decode(codes, "nvfp4").double(), value_table("nvfp4").cuda()[codes.long()])
print(fpx.explain(case.layer, x))
"""
TIME_AND_CAPTURE = """
import logging, torch
from support.reference import random_case
from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._native import core

logging.basicConfig()
logging.getLogger("torch_fpx_backend").setLevel("INFO")
torch.set_grad_enabled(False)
case = random_case("fp6_e2m3", 136, 128, torch.float16, "cuda")
problem = core.Problem("fp6_e2m3", "float16", 128, [(136, True)])
wide = torch.randn(96, 256, dtype=torch.float16, device="cuda")

def report(x, out):
    assert ((out - case.expected(x)).abs() <= case.allowance(x, exact_weights=False)).all()
    is_settled = gpu_of(x.device).known_plan(problem, len(x), True) is not None
    print(core.activity().get("timed", [0])[0], is_settled)

# Its rows are strided, and end where the storage does.
x = wide[:, 128:]
before = torch.cuda.memory_allocated()
report(x, case.layer(x))
assert torch.cuda.max_memory_allocated() - before < 640 * 2**20
assert torch.cuda.memory_allocated() - before < 100 * 2**20  # the vendor's workspaces stay

# Another bucket of M, whose default kernel that timing has loaded.
x = x[:40]
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = case.layer(x)
graph.replay()
report(x, out)
report(x, case.layer(x))
"""
BUGS = {
    "small_m": DOUBLED_SUMS,
    "tiled": DOUBLED_SUMS,
    "warpgroup": DOUBLED_SUMS,
    "dequantize": DOUBLED_WEIGHTS,
    "encode": ("return encode_value(Spec", "return 1 ^ encode_value(Spec"),
    "decode": NEGATED_VALUES,
    "pack": ("= words[word];", "= ~words[word];"),
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FPX_CACHE_DIR", str(tmp_path))


def spoil(gpu, kinds):
    target = gpu_of(gpu).target
    sources = core.emit_all(core.Problem("nvfp4", "float16", 264, [(136, True)]), target)
    for name, conversion in core.Kind.__members__.items():
        dtype = "float16" if name == "encode" else "float32"
        sources.append(core.emit_conversion(conversion, core.find_format("nvfp4"), target, dtype))
    for source in sources:
        if (kind := dict(source.properties)["kernel"]) in kinds:
            right = core.build(source)
            source.text = mutate(source.text, *BUGS[kind])
            right.entry.binary = core.build(source).entry.binary
            core.write_entry(right.key, right.entry)


def run(tokens, deterministic=False, timing="0"):
    return run_python(PROGRAM, str(tokens), str(int(deterministic)), FPX_TIMING=timing)


def run_python(*arguments, **settings):
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-c", *arguments]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr


@pytest.fixture
def fused(gpu):
    """The fused paths for 40 tokens, the usual one first."""
    return (
        ["warpgroup", "small_m"] if gpu_of(gpu).target.family == "Hopper" else ["tiled", "small_m"]
    )


@pytest.mark.parametrize("spoils_all", [False, True], ids=["one kernel", "every kernel"])
def test_wrong_kernels_are_caught_and_replaced(spoils_all, fused, gpu):
    kinds = {*fused, "dequantize", "encode", "decode", "pack"} if spoils_all else {fused[0]}
    kernel = "torch's ops + vendor GEMM" if spoils_all else _PATH_NAMES[fused[1]]
    spoil(gpu, kinds)
    explanation, log = run(40)
    assert set(re.findall(r"WARNING.*wrong results.* fpx_(\w+)_nvfp4", log)) == kinds
    assert kernel in explanation
    assert "failed its check" in explanation


def test_paths_are_timed_once_and_the_winner_is_kept(fused):
    first, first_log = run(40, timing="1")
    times = {path: float(us) for path, us in re.findall(r":(\w+)[^:\n]* takes (\S+) us", first_log)}
    assert set(times) == {*fused, "vendor_gemm"}
    assert times[re.search(r"runs as (\w+)", first_log)[1]] <= min(times.values()) / 0.9
    second, second_log = run(40, timing="1")
    assert second == first
    assert " takes " not in second_log


def test_nothing_is_timed_when_torch_is_deterministic(fused):
    explanation, log = run(40, deterministic=True, timing="1")
    assert _PATH_NAMES[fused[0]] in explanation
    assert " takes " not in log


@pytest.mark.usefixtures("gpu")
def test_the_shared_kernels_are_timed_by_default_but_not_in_a_capture(monkeypatch):
    monkeypatch.delenv("FPX_TIMING", raising=False)
    reports, log = run_python(TIME_AND_CAPTURE, FPX_HOPPER="0")
    # The timings so far, and whether the bucket has its plan for good.
    assert reports.splitlines() == ["1 True", "1 False", "2 True"]
    assert "WARNING:torch_fpx_backend" not in log
    assert set(re.findall(r":(\w+)[^:\n]* takes \S+ us", log)) == {
        "small_m",
        "tiled",
        "vendor_gemm",
    }
