"""The kernels of a mixture of experts, compiled by hipRTC, in their first-use checks."""

import pytest

from torch_fpx_backend._native import core


@pytest.mark.parametrize(
    ("dtype", "size_m", "kind"),
    [
        ("float16", 1, "small_m"),
        ("bfloat16", 8, "small_m"),
        ("float16", 256, "tiled"),
        ("float32", 1, "scalar"),
        ("float16", 8, "sort_pairs"),
        ("bfloat16", 1, "sum_slots"),
    ],
)
def test_each_kind(amd, dtype, size_m, kind):
    problem = core.experts_problem("fp6_e2m3", dtype, 264, 32, True, "swiglu", sums=True)
    kernels = core.emit_plans(problem, amd.target, size_m)[0].kernels
    (source,) = (each for each in kernels if dict(each.properties)["kernel"] == kind)
    assert amd.gpu.find_fault(source) == ""
