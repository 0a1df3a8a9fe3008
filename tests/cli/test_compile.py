"""`fpx compile` and `fpx cache`, each in a process of its own, since hipRTC can crash one."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from torch_fpx_backend._native import core

COMPILE = ("compile", "--arch", "gfx1100", "--format", "fp6_e3m2", "--shape", "1,32,256")
# float32 has no fused kernel, which leaves a single one to build.
COMPILE_ONE = (*COMPILE, "--dtype", "float32")


def fpx(cache, *arguments, stdout=subprocess.PIPE, **environment):
    return subprocess.run(
        [sys.executable, "-m", "torch_fpx_backend", *arguments],
        env={**os.environ, "FPX_CACHE_DIR": str(cache), **environment},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def output(cache, *arguments):
    result = fpx(cache, *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def error(status, cache, *arguments, **environment):
    result = fpx(cache, *arguments, **environment)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    return result.stderr


def outcomes(text):
    """For each key that `fpx compile` printed, "compiled" or "cached"."""
    return dict(re.findall(r"^([0-9a-f]{16})  (\w+)", text, re.MULTILINE))


def kernels(cache, **wanted):
    listed = json.loads(output(cache, "cache", "list", "--json"))
    return [kernel for kernel in listed if wanted.items() <= kernel.items()]


@pytest.fixture(scope="module")
def filled_once(tmp_path_factory):
    return tmp_path_factory.mktemp("filled") / "cache"


@pytest.fixture
def cache(hiprtc, filled_once, tmp_path):
    """A private copy of the cache that COMPILE leaves."""
    if not filled_once.exists():
        assert set(outcomes(output(filled_once, *COMPILE)).values()) == {"compiled"}
    return shutil.copytree(filled_once, tmp_path / "cache")


def test_compile_builds_both_kernels_with_and_without_a_bias(cache):
    built = kernels(cache, target="gfx1100", format="fp6_e3m2", dtype="float16", k="256")
    assert built == kernels(cache)
    assert {kernel["n"] for kernel in built if kernel["kernel"] != "dequantize"} == {"32"}
    kinds = {(kernel["kernel"], kernel.get("bias")) for kernel in built}
    assert kinds >= {("small_m", "no"), ("small_m", "yes"), ("dequantize", None)}


@pytest.mark.parametrize("shape", ["1,32,256", "4096,32,256"])
def test_a_second_compile_is_a_hit_at_any_m(cache, shape):
    before = {file: file.stat().st_ino for file in cache.iterdir()}
    again = outcomes(output(cache, *COMPILE[:-1], shape))
    assert again == {kernel["key"]: "cached" for kernel in kernels(cache)}
    assert before == {file: file.stat().st_ino for file in cache.iterdir()}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_named_and_rebuilt(cache, damage):
    key, *others = (kernel["key"] for kernel in kernels(cache))
    isa = output(cache, "cache", "show", key, "--isa")
    file = cache / f"{key}.fpxk"
    file.write_bytes(damage(file.read_bytes()))
    assert error(1, cache, "cache", "show", key) == f"fpx: {file} is damaged\n"

    rebuilt = fpx(cache, *COMPILE)
    assert (rebuilt.returncode, rebuilt.stderr) == (0, f"fpx: ignoring the damaged file {file}\n")
    assert outcomes(rebuilt.stdout) == {key: "compiled"} | dict.fromkeys(others, "cached")
    assert output(cache, "cache", "show", key, "--isa") == isa


def test_list_has_a_row_a_kernel_and_passes_over_other_files(cache):
    keys = sorted(file.stem for file in cache.iterdir())
    (cache / "notes.fpxk").write_text("not a kernel")
    header, *rows = output(cache, "cache", "list").splitlines()
    assert header.split()[:3] == ["KEY", "KERNEL", "TARGET"]
    assert sorted(row.split()[0] for row in rows) == keys


def test_list_orders_sizes_as_numbers(hiprtc, tmp_path):
    output(tmp_path, *COMPILE_ONE, "--shape", "1,32,1024")
    assert [kernel["k"] for kernel in kernels(tmp_path)] == ["256", "1024"]


def test_show_takes_a_unique_start_of_a_key(cache):
    listed = kernels(cache)
    shown = output(cache, "cache", "show", listed[0]["key"][:10])
    facts = dict(line.split(maxsplit=1) for line in shown.splitlines())
    assert listed[0].items() < facts.items()
    assert "--offload-arch=gfx1100" in facts["recipe"]
    assert f"{len(listed)} keys start" in error(1, cache, "cache", "show", "")


def test_show_source_is_the_bare_text_that_was_compiled(cache):
    (kernel,) = kernels(cache, kernel="dequantize")
    problem = core.Problem("fp6_e3m2", "float16", 256, [(32, False)])
    emitted = [source.text for source in core.emit_all(problem, core.Target("gfx1100"))]
    assert output(cache, "cache", "show", kernel["key"], "--source") in emitted


def test_show_isa_decodes_a_whole_amd_kernel(cache):
    isa = output(cache, "cache", "show", kernels(cache, kernel="small_m")[0]["key"], "--isa")
    assert re.search(r"^v_(wmma|dot2)", isa, re.MULTILINE)
    assert re.search(r"^s_endpgm", isa, re.MULTILINE)
    assert "<unknown>" not in isa


def test_show_isa_decodes_an_nvidia_kernel(nvrtc, nvdisasm, tmp_path):
    (key,) = outcomes(output(tmp_path, *COMPILE_ONE, "--arch", "sm_90"))
    isa = output(tmp_path, "cache", "show", key, "--isa")
    assert "STG" in isa
    assert "EXIT" in isa


def test_a_reader_that_leaves_early_is_no_error(cache):
    reader, writer = os.pipe()
    os.close(reader)
    result = fpx(cache, "cache", "list", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "")


def test_compile_and_cache_do_not_import_torch(hiprtc, tmp_path):
    def imports(*arguments):
        result = fpx(tmp_path, *arguments, PYTHONPROFILEIMPORTTIME="1")
        assert result.returncode == 0
        return {line.split()[-1] for line in result.stderr.splitlines()}

    imported = imports(*COMPILE_ONE) | imports("cache", "list")
    imported |= imports("cache", "show", kernels(tmp_path)[0]["key"], "--isa")
    assert "argparse" in imported
    assert "torch" not in imported


def test_compile_says_when_there_is_no_fused_kernel(hiprtc, tmp_path):
    assert "dequantize at every M: float32" in output(tmp_path, *COMPILE_ONE)


@pytest.mark.parametrize(
    "target", ["gfx9999", "gfx1109", "gfx1100:xnack-", "gfx1100:sramecc+", "gfx1100-strict"]
)
def test_a_target_that_would_crash_hiprtc_is_bad_usage(hiprtc, tmp_path, target):
    assert target in error(2, tmp_path, *COMPILE, "--arch", target)
    assert kernels(tmp_path) == []


def test_a_target_newer_than_hiprtc_lists_the_known_ones(hiprtc_6_3, tmp_path):
    message = error(2, tmp_path, *COMPILE, "--arch", "gfx950")
    assert re.search("does not know the target gfx950.*; it knows .*gfx942", message)


def test_a_target_may_have_features(hiprtc, tmp_path):
    output(tmp_path, *COMPILE_ONE, "--arch", "gfx90a:sramecc+:xnack-")
    (kernel,) = kernels(tmp_path)
    assert kernel["target"] == "gfx90a:sramecc+:xnack-"
    assert "registers" in output(tmp_path, "cache", "show", kernel["key"])


def test_a_target_that_nvrtc_does_not_know_is_bad_usage(nvrtc, tmp_path):
    assert "sm_199" in error(2, tmp_path, *COMPILE_ONE, "--arch", "sm_199")


def test_a_wrong_fpx_hiprtc_is_not_replaced_by_another(tmp_path):
    message = error(1, tmp_path, *COMPILE, FPX_HIPRTC=str(tmp_path / "missing.so"))
    assert "FPX_HIPRTC" in message
    assert "missing.so" in message


def test_compile_fails_if_it_cannot_keep_the_kernel(hiprtc, tmp_path):
    (tmp_path / "file").touch()
    cache = tmp_path / "file" / "cache"
    assert f"cannot write to {cache}" in error(1, cache, *COMPILE_ONE)
