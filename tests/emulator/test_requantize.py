"""The kernel that rounds weights to the type of 8-bit activations."""

import pytest
import torch
from emulator.launch import Kernel
from support.reference import ALL_FORMATS
from support.requantized import check_hard_weight, check_requantized, hard_weight, random_weights

from torch_fpx_backend._native import core
from torch_fpx_backend._ops import packed_shape

FP8, FNUZ = "float8_e4m3fn", "float8_e4m3fnuz"


def run(emulator, layers, dtype, target):
    """The codes and the scales of each layer."""
    format, size_k = layers[0].format, layers[0].in_features
    source = core.emit_requantize(format, size_k, dtype, core.Target(target))
    fields, results = {}, []
    for i, layer in enumerate(layers):
        size_n = layer.out_features
        tiles = torch.full(packed_shape("int8", size_n, size_k), 0x55, dtype=torch.uint8)
        results.append((tiles, torch.full((size_n,), -1, dtype=torch.int32)))
        values = (layer.codes, layer.scales, *results[-1], size_n)
        names = ("codes", "scales", "out codes", "out scales", "rows")
        fields |= {f"{name} {i}": value for name, value in zip(names, values, strict=True)}
    fields |= {f"unused {i}": 0 for i in range(5 * (core.MAX_SEGMENTS - len(layers)))}
    blocks, _ = source.grid(core.TILE_N * max(len(tiles) for tiles, _ in results))
    outputs = [name for name in fields if name.startswith("out")]
    assert emulator.launch(Kernel.generated(source), (blocks, len(layers)), fields, outputs) == []
    return results


@pytest.mark.parametrize(
    ("target", "dtype", "format", "size_k"),
    [
        ("gfx1201", FP8, "nvfp4", 208),
        ("gfx942", FNUZ, "int4_g128_zp", 4240),
        ("gfx950", FP8, "int4_g32_f32_offset", 144),
        ("gfx942", FNUZ, "fp8_e5m2fnuz", 128),
        ("gfx1100", "int8", "fp6_e2m3", 336),
        ("gfx90a", "int8", "int8_g64_f32_zp", 16),
        ("gfx942", FNUZ, "iq4_xs", 144),
        ("gfx942", FNUZ, "nf4_dq", 144),
        *(
            pytest.param(target, dtype, format, 208, marks=pytest.mark.slow)
            for target, dtype in (("gfx950", FP8), ("gfx1030", "int8"))
            for format in ALL_FORMATS
        ),
    ],
)
def test_each_weight_gets_its_nearest_code(emulator, target, dtype, format, size_k):
    layers, weights = random_weights(format, [3, 21], size_k)
    for weight, result in zip(weights, run(emulator, layers, dtype, target), strict=True):
        check_requantized(weight, *result, dtype)


@pytest.mark.parametrize(
    ("target", "dtype", "format"), [("gfx942", FNUZ, "mxfp8_e5m2"), ("gfx1030", "int8", "mxfp4")]
)
def test_zeros_and_extreme_scales(emulator, target, dtype, format):
    layer, weight, finite_rows = hard_weight(format)
    check_hard_weight(weight, finite_rows, *run(emulator, [layer], dtype, target)[0], dtype)


@pytest.mark.parametrize(
    ("problem", "bug"),
    [
        (("nvfp4", 208, FNUZ), ("peaks[i * kRows + thread_index() % kRows]", "peak")),
        (("int4_g32_zp", 144, "int8"), ("kRotationSigns = 0x7888", "kRotationSigns = 0")),
    ],
)
def test_the_first_use_check_sees_a_bug(stand_in, problem, bug):
    stand_in.targets = ["gfx942"]
    assert stand_in.connect().find_requantizing_fault(*problem) == ""
    stand_in.mutate(*bug, kernel="requantize")
    assert "outputs are wrong" in stand_in.connect().find_requantizing_fault(*problem)
