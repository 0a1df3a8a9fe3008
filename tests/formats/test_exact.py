"""Other tools' codes and scales keep every bit of their float32 values, in few bytes."""

import pytest
import torch
from support.reference import TABLES, TWO_LEVEL_FORMATS

from torch_fpx_backend import FpxLinear, _ops
from torch_fpx_backend._formats.exact import pack_groups, pack_two_level

N, K = 19, 224


def values(weight):
    weight.check_scales()
    scales = weight.scales.view(torch.int32)
    return _ops.dequantize(weight.codes, scales, weight.format, weight.size_k, torch.float32)


def unsigned(bits, *shape):
    return torch.randint(2**bits, shape, dtype=torch.uint8)


def spread(grid, size):
    return grid.float()[:, torch.arange(K) // size]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(
    ("size", "dtype", "suffix"),
    [
        (32, torch.float16, "_g32"),
        (64, torch.bfloat16, "_g64"),
        (48, torch.float32, "_g16_f32"),
        (K, torch.float32, "_g128"),
    ],
)
def test_integers(bits, size, dtype, suffix):
    q, shape = unsigned(bits, N, K), (N, -(-K // size))
    scales, offsets = (torch.randn(shape).to(dtype) for _ in range(2))
    points = unsigned(bits, *shape)

    weight = pack_groups(f"int{bits}", q, scales, size, zero_points=points)
    assert weight.format == f"int{bits}{suffix}_zp{4 if bits <= 3 and size <= 48 else 8}"
    assert torch.equal(values(weight), (q - spread(points, size)) * spread(scales, size))

    signed = (q.int() - 2 ** (bits - 1)).char()
    for codes, middle in ((q, None), (q, torch.full(shape, 2 ** (bits - 1))), (signed, None)):
        weight = pack_groups(f"int{bits}", codes, scales, size, zero_points=middle)
        assert weight.format == ("int8" if (bits, size) == (8, K) else f"int{bits}{suffix}")
        assert torch.equal(values(weight), signed * spread(scales, size))

    weight = pack_groups(f"uint{bits}", q, scales, size, offsets=offsets)
    expected = q * spread(scales, size).double() + spread(offsets, size)
    assert torch.equal(values(weight), expected.float())


@pytest.mark.parametrize("bits", [2, 4, 7, 8])
def test_a_zero_point_one_past_the_codes(bits):
    q, scales = unsigned(bits, N, K), torch.randn(N, 7).half()
    weight = pack_groups(f"int{bits}", q, scales, 32, zero_points=torch.full((N, 7), 2**bits))
    assert torch.equal(values(weight), (q.float() - 2**bits) * spread(scales, 32))


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(("dtype", "suffix"), [(torch.float32, "_f32"), (torch.bfloat16, "")])
def test_tables(table, dtype, suffix):
    q, scales = unsigned(4, N, K), torch.rand(N, 4).to(dtype)
    weight = pack_groups(table, q, scales, 64)
    assert weight.format == f"{table}_g64{suffix}"
    assert torch.equal(values(weight), TABLES[table][q.long()] * spread(scales, 64))


def test_from_codes_takes_the_other_widths_and_tables():
    q, scales = unsigned(3, N, K), torch.randn(N, 7)
    numbers = {"int3": q.float() - 4, "nf4": TABLES["nf4"][q.long()]}
    for name, codes in (("int3", q), ("int3", q.char() - 4), ("nf4", q)):
        layer = FpxLinear.from_codes(codes, scales, name, group_size=32)
        assert torch.equal(layer.dequantize(), numbers[name] * spread(scales, 32))
    for name in ("uint3", "q3_k", "int3_g32_perm"):
        with pytest.raises(ValueError, match="from_codes cannot make"):
            FpxLinear.from_codes(q, scales, name, group_size=32)


def test_like_widens_a_format():
    q, scales, middle = unsigned(4, N, K), torch.randn(N, 7).half(), torch.full((N, 7), 8)
    weight = pack_groups("int4", q, scales, 32, zero_points=middle, like="int4_g32_f32_zp8")
    assert weight.format == "int4_g32_f32_zp8"
    assert torch.equal(values(weight), (q.float() - 8) * spread(scales, 32))


@pytest.mark.parametrize("bits", [2, 4])
def test_groups_out_of_order(bits):
    q, scales, points = unsigned(bits, N, K), torch.randn(N, 4).half(), unsigned(bits, N, 4)
    in_order = torch.arange(K) // 64
    for groups, suffix in ((in_order[torch.randperm(K)], "_perm"), (in_order, "")):
        weight = pack_groups(f"int{bits}", q, scales, 64, zero_points=points, group_indices=groups)
        assert weight.format == f"int{bits}_g64_zp8{suffix}"
        assert torch.equal(values(weight), (q.float() - points[:, groups]) * scales[:, groups])


def two_levels(format, rows, depth):
    """The arguments of pack_two_level, and the values as ggml computes them in float32."""
    element, size, bits, has_minimums = TWO_LEVEL_FORMATS[format]
    width, tiles = int(element[-1]), (rows, depth // 128)
    q = unsigned(width, rows, depth)
    s, t = (unsigned(bits, rows, depth // size).int() for _ in range(2))
    d, m = ((torch.randn(tiles) * 2.0 ** torch.randint(-24, 9, tiles)).half() for _ in range(2))

    def scaled(integers, factors):
        return factors.float().repeat_interleave(128, 1) * integers.repeat_interleave(size, 1)

    if has_minimums:
        return (q, s, d, t, m), scaled(s, d) * q - scaled(t, m)
    s -= 2 ** (bits - 1)
    numbers = TABLES["iq4"][q.long()] if element == "iq4" else q.int() - 2 ** (width - 1)
    return (q, s, d), scaled(s, d) * numbers


@pytest.mark.parametrize("format", TWO_LEVEL_FORMATS)
def test_two_levels(format):
    arguments, expected = two_levels(format, 19, 384)
    weight = pack_two_level(format, *arguments)
    assert weight.format == format
    assert torch.equal(values(weight), expected)


@pytest.mark.parametrize(
    ("element", "changes", "message"),
    [
        ("int3", {}, "is no code of int3"),
        ("int4", {"codes": torch.full((N, K), 8, dtype=torch.int8)}, "between -8 and 7"),
        ("int4", {"scales": torch.ones(N, 6)}, r"scales must have shape \[19, 7\]"),
        ("int4", {"scales": torch.full((N, 7), torch.nan)}, "scales hold NaN"),
        ("int4", {"zero_points": torch.full((N, 7), 17)}, "between 0 and 16"),
        ("int4", {"zero_points": torch.ones(N, 7)}, "must be integers"),
        ("int4", {"offsets": torch.ones(N, 7)}, "has no offsets"),
        ("int4", {"group_size": 33}, "multiple of 16"),
        ("int4", {"group_size": 0}, "must be positive"),
        ("int4", {"group_indices": torch.zeros(K, dtype=torch.int32)}, "groups of 32"),
        ("uint4", {}, "needs offsets"),
        ("nf4", {"zero_points": unsigned(4, N, 7)}, "has no zero points"),
        ("fp4_e2m1", {}, "neither an integer nor a table"),
    ],
)
def test_bad_groups_are_refused(element, changes, message):
    arguments = {"codes": unsigned(4, N, K), "scales": torch.ones(N, 7), "group_size": 32}
    with pytest.raises(ValueError, match=message):
        pack_groups(element, **arguments | changes)


def test_bad_blocks_are_refused():
    (q, s, d, t, m), _ = two_levels("q4_k", 4, 256)
    for arguments, message in [
        (("q4_k", q[:, :160], s, d, t, m), "cannot be a q4_k weight"),
        (("q4_k", q, s, d), "needs minimums"),
        (("q4_k", q, s + 64, d, t, m), "between 0 and 63"),
        (("q4_k", q, s, d, t, m / 0), "super-minimums hold NaN"),
        (("q4_k", q, s, d.float(), t, m), "must be float16"),
        (("q4_k", q + 16, s, d, t, m), "is no code"),
        (("int4", q, s, d), "no two-level"),
    ]:
        with pytest.raises(ValueError, match=message):
            pack_two_level(*arguments)
