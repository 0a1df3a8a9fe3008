"""How each library quantizes a weight and runs it. A peer is imported only in its own worker."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import torch_fpx_backend as fpx
from torch_fpx_backend._native import find_format

from .results import DENSE, OURS

Forward = Callable[[Tensor], Tensor]
GROUP = 128


@dataclass
class Quantized:
    forward: Forward  # a deep copy of it must have weights of its own
    weight: Tensor  # dequantized, without the kernel that is timed


@dataclass(frozen=True)
class Contender:
    name: str
    format: str  # ours, of the same width
    distribution: str
    setup: str
    # Gets the weight, the format and the values of M that will be run.
    quantize: Callable[[Tensor, str, Sequence[int]], Quantized]
    only_dtype: torch.dtype | None = None


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def _int4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes of 0 to 15, [N, groups] scales, and the values (code - 8) * scale.

    Scales are powers of two and each group has both end codes, so that the values are exact in
    16 bits and a quantizer that goes by a group's range leaves them as they are.
    """
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 8).log2().round().exp2()
    steps = (groups / scales).round_().clamp_(-8, 7)
    steps[..., 0], steps[..., 1] = -8, 7
    return (steps + 8).byte().flatten(1), scales.squeeze(2), (steps * scales).flatten(1)


def _e2m1(weight: Tensor, group: int, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, [N, groups] scales, and values."""
    groups = weight.unflatten(1, (-1, group))
    scales = (groups.abs().amax(2, keepdim=True).float() / 6).to(scale_dtype)
    codes = fpx.encode(groups / scales.float(), "fp4_e2m1")
    values = fpx.decode(codes, "fp4_e2m1").mul_(scales.float())
    return codes.flatten(1), scales.squeeze(2), values.flatten(1)


def _dense(weight: Tensor, format: str, tokens: Sequence[int]) -> Quantized:
    return Quantized(_linear(weight), weight)


def _ours(weight: Tensor, format: str, tokens: Sequence[int]) -> Quantized:
    layer = _linear(weight)
    fpx.quantize_(layer, format)
    assert isinstance(layer, fpx.FpxLinear)
    return Quantized(layer, layer.dequantize(torch.float32))


_HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "fp6_e3m2": {"dtype": "float6e3m2"},
    "int4": {"dtype": "int4", "group_size": GROUP},
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8_e4m3": {"dtype": "float8e4m3"},
}


def _humming(weight: Tensor, format: str, tokens: Sequence[int]) -> Quantized:
    config = dict(_HUMMING_WEIGHTS[format])
    kind = import_module("humming.layer").HummingLayer
    with weight.device:
        layer = kind(*weight.shape, weight_config=config, torch_dtype=weight.dtype)
    schema = layer.weight_schema
    # The block scales of NVFP4 and MXFP4 have no sign.
    signed = "scale_dtype" not in config
    tensors = schema.quant_tensor(weight, schema, weight.dtype, allow_negative_scale=signed)
    values = schema.dequant_tensors(tensors)
    layer.load_from_tensors(tensors)
    layer.transform()
    # Left alone, it compiles the kernels of every M at the first call.
    ranges = import_module("humming.tune").get_heuristics_config(layer.humming_config)
    used = [each for each in ranges if any(each[0] < m <= each[1] for m in tokens)]
    return Quantized(partial(layer, tuning_config=json.dumps(used)), values)


def _gemlite(weight: Tensor, format: str, tokens: Sequence[int]) -> Quantized:
    helper = import_module("gemlite.helper")
    place = {"device": weight.device, "dtype": weight.dtype}
    if format == "fp8_e4m3":
        layer = helper.A16W8_FP8(**place).from_weights(weight)
        return Quantized(layer, (layer.W_q.float() * layer.scales).T)
    # Its own 4-bit quantizers need the package hqq, or an Inductor compile for each shape.
    if format == "int4":
        codes, scales, values = _int4(weight)
        layer = helper.A16W4_HQQ_INT(**place).from_weights(
            codes, scales, torch.full_like(scales, 8)
        )
    elif format == "mxfp4":
        codes, scales, values = _e2m1(weight, 32, torch.float8_e8m0fnu)
        layer = helper.A16W4_MXFP(**place).from_weights(codes, scales)
    else:
        # Without a factor for the whole weight, the scales would be E4M3's subnormals.
        factor = torch.tensor(256.0, device=weight.device)
        codes, scales, values = _e2m1(weight * factor, 16, torch.float8_e4m3fn)
        layer = helper.A16W4_NVFP(**place).from_weights(codes, scales=scales, meta_scale=factor)
        values /= factor
    return Quantized(layer, values)


def _bitsandbytes(weight: Tensor, format: str, tokens: Sequence[int]) -> Quantized:
    bnb = import_module("bitsandbytes")
    kind = "fp4" if format == "nvfp4" else "nf4"
    codes, state = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type=kind)
    forward = partial(bnb.matmul_4bit, B=codes, quant_state=state)
    return Quantized(forward, bnb.functional.dequantize_4bit(codes, state))


# Where a block's float16 scales start.
_GGUF_SCALES = {"q4_k": (0, 2), "q6_k": (208,)}


def _diffusers_gguf(weight: Tensor, format: str, tokens: Sequence[int]) -> Quantized:
    """The gguf package cannot quantize to these types, and the time depends on no value."""
    library, gguf = import_module("diffusers.quantizers.gguf.utils"), import_module("gguf")
    kind, (size_n, size_k) = gguf.GGMLQuantizationType[format.upper()], weight.shape
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (size_n, size_k // block, block_bytes)
    blocks = torch.randint(256, shape, dtype=torch.uint8, device=weight.device)
    for start in _GGUF_SCALES[format]:
        blocks[..., start], blocks[..., start + 1] = 0, 4  # 2^-14
    values = library.dequantize_gguf_tensor(
        library.GGUFParameter(blocks.flatten(1), quant_type=kind)
    )
    return Quantized(partial(_gguf_linear, blocks.flatten(1), kind, weight.dtype), values)


def _gguf_linear(blocks: Tensor, kind: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    """A deep copy of the layer would lose its weight's type, so the weight is wrapped here."""
    library = import_module("diffusers.quantizers.gguf.utils")
    weight = library.GGUFParameter(blocks, quant_type=kind)
    layer = SimpleNamespace(weight=weight, bias=None, compute_dtype=dtype)
    with mock.patch("torch.tensor", _constant):
        out: Tensor = library.GGUFLinear.forward_native(layer, x)
    return out


def _constant(values: Sequence[int], **options: Any) -> Tensor:
    """diffusers copies its shifts from the host in every call, which no GPU graph can hold."""
    return _kept_constant(tuple(values), **options)


_kept_constant = lru_cache(torch.tensor)


def _int4pack_mm(packed: Tensor, scales_and_offsets: Tensor, x: Tensor) -> Tensor:
    out: Tensor = torch.ops.aten._weight_int4pack_mm(x, packed, GROUP, scales_and_offsets)
    return out


def _torch_int4(weight: Tensor, format: str, tokens: Sequence[int]) -> Quantized:
    codes, scales, values = _int4(weight)
    packed = torch.ops.aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales_and_offsets = torch.stack([scales.T, torch.zeros_like(scales.T)], 2).contiguous()
    return Quantized(partial(_int4pack_mm, packed, scales_and_offsets), values)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return nn.functional.linear(x, weight)


@lru_cache(maxsize=1)
def _compiled_product(*shapes: torch.Size) -> Callable[[Tensor, Tensor], Tensor]:
    """A fresh one for each shape, since Dynamo limits how often a function is compiled."""
    torch.compiler.reset()
    return torch.compile(_product, fullgraph=True, dynamic=False)


def _under_inductor(weight: Tensor, x: Tensor) -> Tensor:
    return _compiled_product(x.shape, weight.shape)(x, weight)


def _torchao(weight: Tensor, format: str, tokens: Sequence[int]) -> Quantized:
    ao = import_module("torchao.quantization")
    if format == "int4":
        # This weight cannot be dequantized, so it gets values that it will keep.
        weight = _int4(weight)[2]
        config = ao.Int4WeightOnlyConfig(
            group_size=GROUP,
            int4_packing_format="tile_packed_to_4d",
            int4_tile_packed_ntile=16 if torch.version.hip else 8,
        )
    elif format == "nvfp4":
        config = import_module("torchao.prototype.mx_formats").NVFP4WeightOnlyConfig()
    else:
        config = ao.Float8WeightOnlyConfig()
    layer = _linear(weight)
    ao.quantize_(layer, config)
    values = weight if format == "int4" else layer.weight.dequantize()
    return Quantized(partial(_under_inductor, layer.weight), values)


_GEMLITE_TUNING = (
    "its configs for the card, or else its default 'fast' autotuning, at 10 ms a config"
)
_INDUCTOR = (
    "torch.compile's default mode, with the Inductor settings that torchao's quantize_ makes"
)

# The slowest to compile come last, for runs with a time limit and few workers.
_PEERS = [
    Contender(
        "torch-int4",
        "int4",
        "torch",
        "aten._weight_int4pack_mm, groups of 128, 8 inner tiles; always bfloat16",
        _torch_int4,
        torch.bfloat16,
    ),
    *(
        Contender(
            "bitsandbytes",
            format,
            "bitsandbytes",
            f"matmul_4bit, {kind}, a float32 scale for each 64",
            _bitsandbytes,
        )
        for format, kind in (("int4", "NF4"), ("nf4", "NF4"), ("nvfp4", "FP4"))
    ),
    *(
        Contender(
            "diffusers-gguf",
            format,
            "diffusers",
            "GGUFLinear in eager mode, which dequantizes at each call; random blocks",
            _diffusers_gguf,
        )
        for format in _GGUF_SCALES
    ),
    *(
        Contender(
            "humming",
            format,
            "humming-kernels",
            f"HummingLayer with {config}; the configs of its default heuristics",
            _humming,
        )
        for format, config in _HUMMING_WEIGHTS.items()
    ),
    *(
        Contender("gemlite", format, "gemlite", f"{kind}; {_GEMLITE_TUNING}", _gemlite)
        for format, kind in (
            ("int4", "A16W4_HQQ_INT, groups of 128"),
            ("fp8_e4m3", "A16W8_FP8"),
            ("mxfp4", "A16W4_MXFP"),
            ("nvfp4", "A16W4_NVFP"),
        )
    ),
    Contender("torchao", "fp8_e4m3", "torchao", f"Float8WeightOnlyConfig; {_INDUCTOR}", _torchao),
    Contender(
        "torchao",
        "nvfp4",
        "torchao",
        f"NVFP4WeightOnlyConfig; always bfloat16; {_INDUCTOR}",
        _torchao,
        torch.bfloat16,
    ),
    Contender(
        "torchao",
        "int4",
        "torchao",
        f"Int4WeightOnlyConfig, tile_packed_to_4d, groups of 128; always bfloat16; {_INDUCTOR}",
        _torchao,
        torch.bfloat16,
    ),
]
PEER_NAMES = list(dict.fromkeys(peer.name for peer in _PEERS))


def choose(formats: Sequence[str], peers: Sequence[str]) -> list[Contender]:
    """The 16-bit linear, ours in each format, and each peer in those that it has."""
    known = {find_format(peer.format).name: peer.format for peer in _PEERS}
    names = dict.fromkeys(known.get(find_format(format).name, format) for format in formats)
    ours = "FpxLinear in eager mode, with its default configs"
    return [
        Contender(DENSE, DENSE, "torch", "nn.Linear", _dense),
        *(Contender(OURS, name, "torch-fpx-backend", ours, _ours) for name in names),
        *(peer for peer in _PEERS if peer.name in peers and peer.format in names),
    ]
