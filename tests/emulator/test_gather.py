"""The kernel of an embedding, in both wave sizes, and its check at first use."""

import pytest
import torch
from emulator.launch import Kernel, KernelFault
from support.reference import random_case

from torch_fpx_backend._native import core


def gather(emulator, target, case, indices):
    layer, dtype = case.layer, case.layer.weight.dtype
    problem = core.Problem(layer.format, str(dtype)[6:], layer.in_features, [(1, False)])
    source = core.emit_gather(problem, core.Target(target))
    out = torch.full((len(indices), layer.in_features), torch.nan, dtype=dtype)
    weight = {"codes": layer.codes, "scales": layer.scales, "rows": layer.out_features}
    arguments = weight | {"indices": indices, "tokens": len(indices), "out": out}
    emulator.launch(Kernel.generated(source), source.grid(len(indices)), arguments, ["out"])
    return out


@pytest.mark.parametrize(
    ("target", "format", "dtype", "size_k"),
    [
        ("gfx1100", "fp6_e2m3", torch.bfloat16, 264),
        ("gfx942", "int4_g32_zp", torch.float16, 131),
        pytest.param("gfx90a", "nvfp4", torch.float32, 200, marks=pytest.mark.slow),
    ],
)
def test_the_rows_are_those_of_the_weight(emulator, target, format, dtype, size_k):
    case = random_case(format, 37, size_k, dtype, "cpu", bias=False)
    indices = torch.cat([torch.tensor([36, 0, 36]), torch.randint(37, (18,))])
    info = torch.finfo(dtype)
    torch.testing.assert_close(
        gather(emulator, target, case, indices).double(),
        case.weight[indices],
        rtol=info.eps / 2 + 2**-22,
        atol=info.eps / 2 * info.tiny,
    )


@pytest.mark.parametrize("index", [-1, 37, 2**32, -(2**63)])
def test_an_index_out_of_range_traps_before_it_is_used(emulator, index):
    case = random_case("fp6_e2m3", 37, 264, torch.bfloat16, "cpu", bias=False)
    with pytest.raises(KernelFault, match="trapped"):
        gather(emulator, "gfx1100", case, torch.tensor([3, index]))


def test_the_check_sees_a_wrong_row(stand_in):
    problem = ("fp6_e2m3", "float16", 200, [(40, False)])
    assert stand_in.connect().find_fault_in_gather(problem) == ""
    stand_in.close()
    stand_in.mutate("args.scales[row]", "args.scales[row % kTileN]", kernel="gather")
    assert "outputs are wrong" in stand_in.connect().find_fault_in_gather(problem)
