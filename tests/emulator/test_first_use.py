"""The check of a new kernel, `fpx check` and `fpx doctor`, on the stand-in HIP runtime."""

import re
import shutil

import pytest
from emulator.device_linear import Linear
from emulator.hip_client import OUT, Read
from support.linear_case import LinearCase
from support.mutation import DOUBLED_SUMS, DOUBLED_WEIGHTS, NEGATED_VALUES

from torch_fpx_backend._native import core

FPX = ("-m", "torch_fpx_backend")
ONE_WRONG_ROW = (".weight, inside);", ".weight, inside) * (inside != 33);")
NO_LAST_TOKEN = ("token <= block.last_token;", "token < block.last_token;")
FLUSHED_WEIGHTS = ("kFlushesSubnormals = true", "kFlushesSubnormals = false")
UNMASKED_K = ("if constexpr (!kInsideK)", "if constexpr (false)")
STORES_PAST_M = ("if (token <= last) store_words", "store_words")


@pytest.fixture(scope="module")
def earlier_kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("earlier_kernels")


@pytest.fixture
def stand_in(stand_in, earlier_kernels):
    """Its cache starts with what earlier tests compiled, and with no verdict or timing."""
    cache = shutil.copytree(earlier_kernels, stand_in.cache)
    yield stand_in
    for kernel in cache.glob("*.fpxk"):
        shutil.copy(kernel, earlier_kernels)


def launches(stand_in):
    return len(stand_in.calls("hipModuleLaunchKernel"))


def launch_in_a_new_process(stand_in):
    before = launches(stand_in)
    linear = Linear(stand_in.connect())
    linear.launch()
    linear.check()
    stand_in.close()
    return launches(stand_in) - before


def test_a_kernel_is_checked_once_for_each_machine(stand_in):
    assert [launch_in_a_new_process(stand_in) for _ in range(2)] == [2, 1]
    stand_in.targets = ["gfx1151"]
    assert launch_in_a_new_process(stand_in) == 2


@pytest.mark.parametrize("damage", [b"", b"passed", b"pa\xffed\n", b"maybe\n"])
def test_a_damaged_verdict_is_no_verdict(stand_in, damage):
    launch_in_a_new_process(stand_in)
    (note,) = stand_in.cache.glob("*.fpxn")
    note.write_bytes(damage)
    assert launch_in_a_new_process(stand_in) == 2


def test_the_check_frees_what_it_took(stand_in):
    linear = Linear(stand_in.connect())
    taken = len(stand_in.calls("hipMalloc"))
    linear.launch()
    assert len(stand_in.calls("hipFree")) == len(stand_in.calls("hipMalloc")) - taken > 0


def test_a_wrong_kernel_is_never_used_and_the_next_path_runs(stand_in, capfd):
    stand_in.mutate(*DOUBLED_SUMS, kernel="tiled")
    case = LinearCase("fp6_e3m2", "float16", 40, [40], 200)
    for launches_so_far in (3, 4):  # two checks and the call; then only the call
        hip = stand_in.connect()
        linear = Linear(hip, case=case)
        linear.launch()
        linear.check()
        assert hip.plan(case.description, 40) == (
            "small_m",
            "a faster kernel did not compile or failed its check on this GPU",
        )
        stand_in.close()
        assert launches(stand_in) == launches_so_far
        warning = capfd.readouterr().err
        assert re.search("wrong results.*`fpx check`.*fpx_tiled.*outputs are wrong", warning)


@pytest.mark.parametrize(
    ("target", "format", "dtype", "kind", "bug", "fault"),
    [
        ("gfx90a", "fp6_e3m2", "float16", "small_m", FLUSHED_WEIGHTS, "outputs are wrong"),
        ("gfx90a", "nvfp4", "float16", "tiled", FLUSHED_WEIGHTS, "outputs are wrong"),
        ("gfx1100", "fp6_e2m3", "bfloat16", "tiled", ONE_WRONG_ROW, r"\[0, 33\]"),
        ("gfx1030", "fp6_e3m2", "float16", "small_m", NO_LAST_TOKEN, "is -?nan"),
        ("gfx942", "nvfp4", "bfloat16", "small_m", UNMASKED_K, "outputs are wrong"),
        ("gfx1100", "fp6_e3m2", "float16", "tiled", STORES_PAST_M, "past the end"),
    ],
)
def test_the_check_sees_a_subtle_fault(stand_in, target, format, dtype, kind, bug, fault):
    problem = (format, dtype, 200, [(40, True)])
    stand_in.targets = [target]
    assert stand_in.connect().find_fault(problem, kind) == ""
    stand_in.close()
    stand_in.mutate(*bug, kernel=kind)
    assert re.search(fault, stand_in.connect().find_fault(problem, kind))


def test_a_kernel_that_does_not_compile_gives_way_to_the_next(stand_in, capfd, monkeypatch):
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-DRegisterLoop=1")
    linear = Linear(stand_in.connect(), case=LinearCase("fp6_e3m2", "float16", 40, [40], 200))
    linear.launch()
    linear.check()
    assert re.search("does not compile.*fpx_tiled", capfd.readouterr().err)


LAYER = ("fp6_e3m2", "float16", 64, [(16, False)])
BUILD_THE_SMALL_M_KERNEL = f"""
from torch_fpx_backend._native import core
sources = core.emit_likely(core.Problem(*{LAYER}), core.Target("gfx1100"), 40)
core.build(next(source for source in sources if "small_m" in source.name))
"""
VENDOR_WINS = {"tiled": 9, "small_m": 5, "vendor_gemm": 3}


def timed_path(stand_in, **costs):
    result = stand_in.connect().plan_timed(LAYER, 40, costs)
    stand_in.close()
    return result


def test_the_fastest_path_wins_and_is_kept(stand_in):
    path, reason, runs = timed_path(stand_in, tiled=9, small_m=3, vendor_gemm=5)
    assert (path, reason) == ("small_m", "it was the fastest when timed on this GPU")
    assert runs > 0
    assert timed_path(stand_in, tiled=1, small_m=9, vendor_gemm=9) == (path, reason, 0)


def test_the_default_path_keeps_a_close_race(stand_in):
    assert timed_path(stand_in, tiled=40, small_m=50, vendor_gemm=39)[:2] == ("tiled", "")


def test_a_path_that_cannot_run_is_left_out_and_no_winner_is_kept(stand_in, capfd):
    assert timed_path(stand_in, tiled=3, small_m=2, vendor_gemm=None)[0] == "small_m"
    assert "the vendor_gemm path is left out" in capfd.readouterr().err
    assert timed_path(stand_in, tiled=3, small_m=2, vendor_gemm=1)[0] == "vendor_gemm"


def test_a_refused_gemm_gives_way_with_its_reason(stand_in, monkeypatch, capfd):
    monkeypatch.setenv("FPX_TIMING", "0")
    stand_in.targets = ["gfx942"]
    problem = ("fp6_e3m2", "float16", 64, [(16, False)], "identity", "float8_e4m3fnuz")
    path, reason, _ = stand_in.connect().plan_timed(problem, 300, {"vendor_gemm": None})
    stand_in.close()
    assert (path, reason) == ("tiled", "the vendor's library refused the usual 8-bit GEMM")
    assert "torch refuses vendor_gemm fp8" in capfd.readouterr().err


def test_the_check_sees_faults_around_an_8_bit_gemm(stand_in):
    stand_in.targets = ["gfx942"]
    shapes = [(32, True), (16, False)]
    problem = ("fp6_e2m3", "float16", 80, shapes, "identity", "float8_e4m3fnuz", False, False, True)
    bugs = {
        "dequantize": ("kStep * kQuarters + quarter]", "kStep * kQuarters + (quarter ^ 1)]"),
        "epilogue": ("power_of_two(-Spec::kProductExponent)", "1"),
        "tiled": ("Spec::kConcatenatedN == 0 ?", "true ?"),
    }
    hip = stand_in.connect()
    assert [hip.find_fault(problem, kind) for kind in bugs] == [""] * 3
    for kind, bug in bugs.items():
        stand_in.mutate(*bug, kernel=kind)
    hip = stand_in.connect()
    assert all("outputs are wrong" in hip.find_fault(problem, kind) for kind in bugs)


def test_the_check_sees_a_scale_from_part_of_a_token(stand_in):
    problem = ("fp6_e2m3", "float32", 16, [(1040, False)], "gelu", "", False, False, False, "int8")
    assert stand_in.connect().find_fault(problem, "epilogue") == ""
    stand_in.mutate("combine(value, of_wave[wave])", "of_wave[wave]", kernel="epilogue")
    assert "outputs are wrong" in stand_in.connect().find_fault(problem, "epilogue")


@pytest.mark.parametrize(
    ("widths", "norm", "bug"),
    [
        ([32, 1040], "", ("(k - kStart)", "k % kStepK")),
        ([1040], "layer modulate add", ("< Spec::kN ? sum : 0", "< Spec::kN ? sum : sum")),
    ],
)
def test_the_check_sees_faults_in_rounding(stand_in, widths, norm, bug):
    assert stand_in.connect().find_fault_in_rounding(widths, "int8", norm) == ""
    stand_in.mutate(*bug, kernel="round_tokens")
    assert "outputs are wrong" in stand_in.connect().find_fault_in_rounding(widths, "int8", norm)


@pytest.mark.parametrize("error", [-1e6, -0.99])
def test_one_false_time_does_not_choose_the_path(stand_in, monkeypatch, error):
    monkeypatch.setenv("STAND_IN_TIME_ERRORS", f"0 0 {error}")
    assert timed_path(stand_in, tiled=5, small_m=3, vendor_gemm=9)[0] == "small_m"


def test_with_no_valid_time_the_default_runs_and_no_winner_is_kept(stand_in, monkeypatch, capfd):
    monkeypatch.setenv("STAND_IN_TIME_ERRORS", "0 0 -2 " * 7)
    assert timed_path(stand_in, tiled=5, small_m=3, vendor_gemm=9)[:2] == ("tiled", "")
    assert "no valid time" in capfd.readouterr().err
    monkeypatch.delenv("STAND_IN_TIME_ERRORS")
    assert timed_path(stand_in, tiled=5, small_m=3, vendor_gemm=9)[0] == "small_m"


def test_weights_are_timed_cold_and_activations_warm(stand_in):
    costs = {
        "tiled": [Read("weight", warm=5, cold=40)],
        "small_m": [Read("x", warm=10, cold=90), Read("weight", warm=10, cold=20)],
        "vendor_gemm": 35,
    }
    assert timed_path(stand_in, **costs)[0] == "small_m"


def test_the_time_that_the_host_takes_to_launch_is_not_counted(stand_in):
    slow_to_launch = [Read("weight", warm=5, cold=5, host=100)] * 3
    assert (
        timed_path(stand_in, tiled=20, small_m=30, vendor_gemm=slow_to_launch)[0] == "vendor_gemm"
    )


def test_a_timing_borrows_twice_the_cache_and_leaves_nothing_behind(stand_in):
    hip = stand_in.connect()
    hip.plan_timed(LAYER, 40, VENDOR_WINS)
    sizes = [call["bytes"] for call in stand_in.calls("hipMalloc")]
    assert [size for size in sizes if size > 2**20] == [2 * 96 * 2**20]
    assert len(stand_in.calls("hipFree")) == len(sizes) - len(["x", "weight"])
    assert hip.status("hipGetLastError") == 0


def test_with_no_memory_for_a_timing_the_default_runs(stand_in, monkeypatch, capfd):
    monkeypatch.setenv("STAND_IN_LARGEST_ALLOCATION", str(2**20))
    assert timed_path(stand_in, **VENDOR_WINS)[:2] == ("tiled", "")
    assert re.search("a timing failed.*out of memory", capfd.readouterr().err)
    assert winners(stand_in) == []


def winners(stand_in):
    notes = (core.parse_entry(file.read_bytes()).entry for file in stand_in.cache.glob("*.fpxn"))
    return [dict(note.properties)["note"] for note in notes if not note.is_verdict]


def after_spending(stand_in, seconds):
    """The path that a new process settles on, and the kernels that it compiles and loads."""
    hip, before = stand_in.connect(), len(stand_in.calls("hipModuleLoadData"))
    hip.spend_on_timing(seconds)
    path = hip.plan_timed(LAYER, 40, VENDOR_WINS)[0]
    result = path, hip.count("compiled"), len(stand_in.calls("hipModuleLoadData")) - before
    stand_in.close()
    return result


def test_what_the_time_limit_leaves_is_timed_by_a_later_process(stand_in, tmp_path, capfd):
    stand_in.cache = tmp_path / "empty"
    assert after_spending(stand_in, 41) == ("tiled", 1, 1)
    assert capfd.readouterr().err.count("may spend 60 s on timing") == 1
    # With no time to compile, what is compiled already still takes part.
    stand_in.run("-c", BUILD_THE_SMALL_M_KERNEL)
    assert after_spending(stand_in, 56) == ("tiled", 0, 1)
    assert after_spending(stand_in, 41) == ("small_m", 0, 2)
    assert winners(stand_in) == []
    assert after_spending(stand_in, 0) == ("vendor_gemm", 1, 3)
    assert winners(stand_in) == ["vendor_gemm"]
    assert after_spending(stand_in, 60) == ("vendor_gemm", 0, 1)


def test_a_timing_that_is_asked_for_has_no_limit_and_shows_progress(stand_in, monkeypatch, capfd):
    monkeypatch.setenv("FPX_TIMING", "1")
    assert after_spending(stand_in, 100)[0] == "vendor_gemm"
    assert re.fullmatch(r"(fpx: timing kernels .* 1\d\d s so far\n)+", capfd.readouterr().err)


def test_a_capture_takes_the_default_plan_and_leaves_the_timing_for_later(stand_in):
    hip = stand_in.connect()
    stream = hip.call("hipStreamCreate", OUT)

    def plan(tokens, is_captured):
        if is_captured:
            hip.call("hipStreamBeginCapture", stream, 0)
        path, _, runs = hip.plan_timed(LAYER, tokens, VENDOR_WINS, False, stream)
        if is_captured:
            hip.call("hipStreamEndCapture", stream, OUT)  # which fails if anything spoiled it
        return path, runs > 0

    # Two buckets of M, which have the same default kernel.
    assert plan(96, is_captured=False) == ("vendor_gemm", True)
    assert plan(40, is_captured=True) == ("tiled", False)
    assert winners(stand_in) == ["vendor_gemm"]
    assert plan(40, is_captured=False) == ("vendor_gemm", True)
    assert plan(40, is_captured=True) == ("vendor_gemm", False)


def test_timing_can_be_turned_off(stand_in, monkeypatch):
    monkeypatch.setenv("FPX_TIMING", "0")
    assert timed_path(stand_in, tiled=9, small_m=3, vendor_gemm=5) == ("tiled", "", 0)


@pytest.mark.slow
def test_fpx_check_reports_each_kernel_and_the_wrong_ones(stand_in):
    stand_in.targets = ["gfx1100"]
    stand_in.mutate(*NEGATED_VALUES, kernel="decode")
    stand_in.mutate(*DOUBLED_WEIGHTS, kernel="dequantize", dtype="float32")
    result = stand_in.run(*FPX, "check", "--format", "FP6")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert re.match(r"fpx: 2 of \d+ kernels failed", result.stderr)
    assert re.findall(r"FAILED  fpx_([a-z]+)_", result.stdout) == ["dequantize", "decode"]
    passed = set(re.findall(r"ok  fpx_(\w+)_fp6_e3m2", result.stdout))
    of_linears = {"small_m", "tiled", "dequantize", "gather", "epilogue", "encode", "pack"}
    assert passed == {*of_linears, "scalar", "sort_pairs", "sum_slots", "requantize"}
    assert "gfx1100 (RDNA3)" in result.stdout
    assert f"FPX_HIP={stand_in.library}" in result.stdout


def test_fpx_check_passes_a_good_gpu_without_torch(stand_in):
    result = stand_in.run("-X", "importtime", *FPX, "check", "--format", "fp6_e5m0")
    assert result.returncode == 0
    passed = re.findall(r"ok  fpx_(\w+)_(?:fp6_e5m0|int8) ", result.stdout)
    assert {"dequantize", "scalar", "requantize", "round_tokens", "pack"} <= {*passed}
    assert result.stdout.endswith(f"All {len(passed)} kernels are right.\n")
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_fpx_check_with_no_gpu_fails(stand_in):
    stand_in.targets = []
    result = stand_in.run(*FPX, "check", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert re.fullmatch("fpx: there is no GPU to check.*no ROCm-capable device.*\n", result.stderr)


def test_fpx_doctor_describes_the_machine_and_what_it_lacks(stand_in, tmp_path):
    stand_in.cache = tmp_path / "empty"
    stand_in.targets = ["gfx1030", "gfx950"]
    result = stand_in.run(*FPX, "doctor", HSA_OVERRIDE_GFX_VERSION="10.3.0")
    assert (result.returncode, result.stderr) == (1, "fpx: there is an error under hipRTC\n")
    for line in (
        r"torch +2\.\d+.* build",
        rf"HIP runtime +{re.escape(str(stand_in.library))}",
        r"  device 0 .*gfx1030: RDNA2, dot2",
        r"hipRTC +ERROR: .*know the target gfx950 \(CDNA4 needs ROCm 7.0 or later\)",
        r"  targets .*gfx1100",
        rf"cache +{re.escape(str(stand_in.cache))}, 1 kernels",
        r"setting +HSA_OVERRIDE_GFX_VERSION=10.3.0",
    ):
        assert re.search(f"^{line}", result.stdout, re.MULTILINE), line


def test_the_check_sees_a_norm_of_the_wrong_token(stand_in):
    fused = ("identity", "", False, False, False, "", False, 0, 0, "layer multiply add")
    problem = ("fp6_e2m3", "bfloat16", 1040, [(24, False)], *fused)
    assert stand_in.connect().find_fault(problem, "small_m") == ""
    stand_in.mutate("own.first_token = m_block;", "own.first_token = 0;", kernel="small_m")
    assert "outputs are wrong" in stand_in.connect().find_fault(problem, "small_m")
