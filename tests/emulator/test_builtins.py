"""Each emulated builtin against a source that the emulator was not written from."""

import json

import pytest
import torch
from emulator.launch import KernelFault
from emulator.probe import run_probe, wave_size
from support.outside_files import outside_path

# The builtin, its operand type, and its entry in the output of AMD's matrix instruction calculator.
MATRIX_BUILTINS = [
    ("gfx1100", "wmma_f32_16x16x16_f16_w32", "Halves16", "rdna3 v_wmma_f32_16x16x16_f16"),
    ("gfx1100", "wmma_f32_16x16x16_bf16_w32", "Shorts16", "rdna3 v_wmma_f32_16x16x16_bf16"),
    ("gfx1201", "wmma_f32_16x16x16_f16_w32_gfx12", "Halves8", "rdna4 v_wmma_f32_16x16x16_f16"),
    ("gfx1201", "wmma_f32_16x16x16_bf16_w32_gfx12", "Shorts8", "rdna4 v_wmma_f32_16x16x16_bf16"),
    ("gfx90a", "mfma_f32_16x16x16f16", "Halves4", "cdna2 v_mfma_f32_16x16x16f16"),
    ("gfx90a", "mfma_f32_16x16x16bf16_1k", "Shorts4", "cdna2 v_mfma_f32_16x16x16bf16_1k"),
    ("gfx942", "mfma_f32_16x16x16f16", "Halves4", "cdna3 v_mfma_f32_16x16x16_f16"),
    ("gfx942", "mfma_f32_16x16x16bf16_1k", "Shorts4", "cdna3 v_mfma_f32_16x16x16_bf16"),
    # The calculator has no CDNA4. These keep the layout of CDNA3's instruction of the same shape.
    ("gfx950", "mfma_f32_16x16x32_f16", "Halves8", "cdna3 v_mfma_f32_16x16x32_fp8_fp8"),
    ("gfx950", "mfma_f32_16x16x32_bf16", "BFloats8", "cdna3 v_mfma_f32_16x16x32_fp8_fp8"),
]


def multiply(emulator, target, builtin, operand, a, b, c):
    """Each tensor has one row a lane."""
    dtype = torch.float16 if operand.startswith("Halves") else torch.bfloat16
    rest = {"mfma": ", 0, 0, 0", "wmma": "", "fdot": ", false"}[builtin[:4]]
    sums = "float" if builtin == "fdot2" else f"Floats{c.shape[1]}"
    body = f"""auto& sums = (({sums}*)args.out)[thread];
  sums = __builtin_amdgcn_{builtin}((({operand}*)args.a)[thread], (({operand}*)args.b)[thread],
                                    sums{rest});"""
    out = c.float().clone()
    run_probe(emulator, target, body, a=a.to(dtype), b=b.to(dtype), out=out)
    return out


def calculated_layout(entry):
    architecture, mnemonic = entry.split()
    layouts = json.loads(outside_path("matrix_layouts.json").read_text())
    return layouts["instructions"][architecture][mnemonic]


def in_lanes(matrix, places):
    return matrix[torch.tensor(places).unbind(-1)]


@pytest.mark.parametrize(("target", "builtin", "operand", "entry"), MATRIX_BUILTINS)
def test_matrix_layouts_match_amds_calculator(emulator, target, builtin, operand, entry):
    layout = calculated_layout(entry)
    shapes = [(layout[rows], layout[columns]) for rows, columns in ("mk", "kn", "mn")]
    a, b, c = (torch.randint(-100, 100, shape).double() for shape in shapes)
    operands = in_lanes(a, layout["A"]), in_lanes(b, layout["B"]), in_lanes(c, layout["D"])
    out = multiply(emulator, target, builtin, operand, *operands)
    assert torch.equal(out.double(), in_lanes(a @ b + c, layout["D"]))


BYTE_BUILTINS = [
    (
        "gfx1201",
        "wmma_f32_16x16x16_fp8_fp8_w32_gfx12",
        "Ints2",
        "rdna4 v_wmma_f32_16x16x16_fp8_fp8",
    ),
    ("gfx1201", "wmma_i32_16x16x16_iu8_w32_gfx12", "Ints2", "rdna4 v_wmma_i32_16x16x16_iu8"),
    ("gfx1100", "wmma_i32_16x16x16_iu8_w32", "Ints4", "rdna3 v_wmma_i32_16x16x16_iu8"),
    ("gfx90a", "mfma_i32_16x16x16i8", "int", "cdna2 v_mfma_i32_16x16x16i8"),
    ("gfx942", "mfma_i32_16x16x32_i8", "long", "cdna3 v_mfma_i32_16x16x32_i8"),
    ("gfx942", "mfma_f32_16x16x32_fp8_fp8", "long", "cdna3 v_mfma_f32_16x16x32_fp8_fp8"),
]


@pytest.mark.parametrize(("target", "builtin", "operand", "entry"), BYTE_BUILTINS)
def test_8_bit_layouts_match_amds_calculator(emulator, target, builtin, operand, entry):
    layout = calculated_layout(entry)
    fp8 = torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn
    dtype, sum_type = (fp8, torch.float32) if "fp8" in builtin else (torch.int8, torch.int32)
    shapes = [(layout[rows], layout[columns]) for rows, columns in ("mk", "kn", "mn")]
    a, b, c = (torch.randint(-127, 128, shape).to(dtype).double() for shape in shapes)
    out = in_lanes(c, layout["D"]).to(sum_type)
    sums = f"{'Floats' if 'fp8' in builtin else 'Ints'}{out.shape[1]}"
    first, second = (f"(({operand}*)args.{name})[thread]" for name in "ab")
    call = f"{first}, {second}, sums{', 0, 0, 0' if 'mfma' in builtin else ''}"
    if "iu8" in builtin:
        call = f"true, {first}, true, {second}, sums, false"
    body = f"auto& sums = (({sums}*)args.out)[thread]; sums = __builtin_amdgcn_{builtin}({call});"
    operands = {"a": in_lanes(a, layout["A"]).to(dtype), "b": in_lanes(b, layout["B"]).to(dtype)}
    run_probe(emulator, target, body, **operands, out=out)
    assert torch.equal(out.double(), in_lanes(a @ b + c, layout["D"]))


def test_f8f6f4_is_four_of_cdna3s_fp8_instruction(emulator):
    """The calculator has no CDNA4. Rows and results keep their lanes, and only k is longer."""
    layout = calculated_layout("cdna3 v_mfma_f32_16x16x32_fp8_fp8")
    fp8 = torch.float8_e4m3fn
    a, b = (torch.randint(-127, 128, shape).to(fp8) for shape in [(4, 16, 32), (4, 32, 16)])
    c = torch.randint(-127, 128, (16, 16)).double()
    operands = {
        name: torch.cat([in_lanes(part, layout[name.upper()]) for part in parts.float()], 1).to(fp8)
        for name, parts in {"a": a, "b": b}.items()
    }
    body = """auto& sums = ((Floats4*)args.out)[thread];
  sums = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      ((Ints8*)args.a)[thread], ((Ints8*)args.b)[thread], sums, 0, 0, 0, 127, 0, 127);"""
    out = in_lanes(c, layout["D"]).float()
    run_probe(emulator, "gfx950", body, **operands, out=out)
    assert torch.equal(out.double(), in_lanes((a.double() @ b.double()).sum(0) + c, layout["D"]))


@pytest.mark.parametrize("which", [0, 1], ids=["A", "B"])
def test_rdna3_half_waves_must_agree(emulator, which):
    operands = torch.ones(2, 32, 16)
    operands[which, 21, 7] = 2
    with pytest.raises(KernelFault, match="half-waves of a WMMA differ: lanes 5 and 21"):
        multiply(emulator, *MATRIX_BUILTINS[0][:3], *operands, torch.zeros(32, 8))


@pytest.mark.parametrize(
    ("builtin", "operand", "subnormal", "slots", "sums", "depth"),
    [
        ("mfma_f32_16x16x16f16", "Halves4", 2.0**-15, 4, 4, 16),
        ("mfma_f32_16x16x16bf16_1k", "Shorts4", 2.0**-127, 4, 4, 16),
        ("fdot2", "Halves2", 2.0**-15, 2, 1, 2),
    ],
)
def test_only_gfx90a_flushes_subnormals(emulator, builtin, operand, subnormal, slots, sums, depth):
    def product(target, a, b):
        operands = torch.full((64, slots), a), torch.full((64, slots), b), torch.zeros(64, sums)
        return multiply(emulator, target, builtin, operand, *operands).unique().item()

    assert product("gfx942", subnormal, 8.0) == 8 * depth * subnormal
    assert product("gfx90a", subnormal, 8.0) == product("gfx90a", 8.0, subnormal) == 0
    assert product("gfx90a", 2 * subnormal, 8.0) == 16 * depth * subnormal


@pytest.mark.parametrize(
    ("target", "call"),
    [
        ("gfx1010", "fdot2({}, {}, 0, false)"),
        ("gfx1030", "wmma_f32_16x16x16_f16_w32({}, {}, {})"),
        ("gfx1201", "wmma_f32_16x16x16_f16_w32({}, {}, {})"),
        ("gfx1100", "wmma_f32_16x16x16_f16_w32_gfx12({}, {}, {})"),
        ("gfx906", "mfma_f32_16x16x16f16({}, {}, {}, 0, 0, 0)"),
        ("gfx942", "mfma_f32_16x16x32_f16({}, {}, {}, 0, 0, 0)"),
        ("gfx942", "mfma_scale_f32_16x16x128_f8f6f4({}, {}, {}, 0, 0, 0, 127, 0, 127)"),
        ("gfx942", "cvt_scalef32_pk_f16_fp8(0, 1, false)"),
    ],
)
def test_a_builtin_that_the_target_lacks_is_a_fault(emulator, target, call):
    with pytest.raises(KernelFault, match=f"{target} lacks"):
        run_probe(emulator, target, f"__builtin_amdgcn_{call};")


@pytest.mark.parametrize(("wide", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize(
    ("narrow", "source"), [("fp8", torch.float8_e4m3fn), ("bf8", torch.float8_e5m2)]
)
def test_scaled_conversions_match_torch_on_every_byte(emulator, wide, dtype, narrow, source):
    body = f"""for (int half = 0; half < 2; ++half) {{
    const auto pair = __builtin_amdgcn_cvt_scalef32_pk_{wide}_{narrow}(
        ((unsigned*)args.codes)[thread], 0.375F, half);
    ((unsigned*)args.out)[2 * thread + half] = __builtin_bit_cast(unsigned, pair);
  }}"""
    codes, out = torch.arange(256, dtype=torch.uint8), torch.zeros(256, dtype=dtype)
    run_probe(emulator, "gfx950", body, codes=codes, out=out)
    expected = (codes.view(source).float() * 0.25).to(dtype)  # the scale's exponent alone
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_byte_permutes(emulator):
    body = """((unsigned*)args.out)[thread] =
      __builtin_amdgcn_perm(0x77665544, 0x33228100, 0x0C0C0C00 | thread);"""
    out = torch.zeros(32, dtype=torch.int32)
    run_probe(emulator, "gfx1100", body, out=out)
    picked, signs = [0, 0x81, 0x22, 0x33, 0x44, 0x55, 0x66, 0x77], [0xFF, 0, 0, 0]
    assert out.tolist() == [*picked, *signs, 0, *[0xFF] * 19]


@pytest.mark.parametrize("target", ["gfx1100", "gfx942"])
def test_lanes_trade_values_within_their_wave(emulator, target):
    body = """int* const out = (int*)args.out + 2 * thread;
  out[0] = __builtin_amdgcn_ds_bpermute(4 * (thread + 5), thread);
  out[1] = __builtin_amdgcn_readfirstlane(thread);"""
    lanes = wave_size(target)
    out = torch.zeros(2, lanes, 2, dtype=torch.int32)
    run_probe(emulator, target, body, waves=2, out=out)
    threads = torch.arange(2 * lanes, dtype=torch.int32).view(2, lanes)
    assert torch.equal(out[..., 0], threads.roll(-5, 1))
    assert torch.equal(out[..., 1], threads[:, :1].expand(2, lanes))
