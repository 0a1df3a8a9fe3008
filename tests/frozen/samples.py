"""What the checkpoints in version_1 hold, and how they were written.

Every number comes from SHAKE-128 of its name, as no library's random generator is promised to stay
the same. `python -m frozen.samples`, run in tests, writes the samples that version_1 lacks.
"""

import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from support.reference import (
    NESTED_FORMATS,
    TWO_LEVEL_FORMATS,
    nested_terms,
    packed_layer,
    stored_zero_points,
    two_level_terms,
    value_table,
)
from torch import nn

import torch_fpx_backend as fpx

FOLDER = Path(__file__).parent / "version_1"


def pick(name, shape, count):
    """Whole numbers below `count`."""
    data = hashlib.shake_128(name.encode()).digest(4 * math.prod(shape))
    numbers = [int.from_bytes(data[i : i + 4], "little") % count for i in range(0, len(data), 4)]
    return torch.tensor(numbers).view(shape)


def floats(name, shape, dtype):
    """Of either sign, from 1/4 to 1, with all of the dtype's bits in use."""
    steps = round(1 / torch.finfo(dtype).eps)
    drawn = pick(name, shape, 4 * steps)
    kinds = torch.tensor([0.25, -0.25, 0.5, -0.5], dtype=torch.float64)
    return (kinds[drawn // steps] * (1 + (drawn % steps).double() / steps)).to(dtype)


class Weight:
    """A quantized weight's parts, and its values in float64."""

    def __init__(self, name, format, shape):
        name, (rows, depth) = f"{name} {format}", shape
        table = value_table(format)
        finite = table.isfinite().nonzero().flatten()
        self.codes = finite[pick(f"{name} codes", shape, len(finite))].byte()
        self.row_scales = floats(f"{name} rows", (rows,), torch.float32)
        self.block_scales = self.shifts = None
        products, offsets = table[self.codes.long()], torch.zeros(shape, dtype=torch.float64)
        if format in TWO_LEVEL_FORMATS:
            self.block_scales, factors, offsets = two_level_terms(
                format,
                *shape,
                lambda term, *others: pick(f"{name} integers {term}", *others),
                lambda term, size: floats(f"{name} halves {term}", size, torch.float16),
            )
            products *= factors
        elif format in NESTED_FORMATS:
            self.block_scales, factors = nested_terms(
                *shape,
                lambda *others: pick(f"{name} levels", *others),
                lambda size, dtype: floats(f"{name} {dtype}", size, dtype),
            )
            products *= factors
        elif found := re.search(r"^nv|^mx|_g(\d+)", format):
            size = int(found[1] or {"nv": 16, "mx": 32}[found[0]])
            groups, group = (rows, -(-depth // size)), torch.arange(depth) // size
            self.block_scales, factors = _block_scales(f"{name} blocks", format, groups)
            if "_zp" in format:
                points = table[pick(f"{name} zero points", groups, len(table))]
                self.shifts = stored_zero_points(format.removesuffix("_perm"), points)
                products -= points[:, group]
            products *= factors[:, group]
            if format.endswith("_offset"):
                self.shifts = floats(f"{name} offsets", groups, self.block_scales.dtype)
                offsets += self.shifts[:, group]
        self.format, self.order = format, None
        if format.endswith("_perm"):
            self.order = pick(f"{name} order", (depth,), 2**31).argsort(stable=True)
            products, offsets = (each[:, self.order.argsort()] for each in (products, offsets))
        self.values = (products + offsets) * self.row_scales[:, None]
        self._magnitudes = (products.abs() + offsets.abs()) * self.row_scales[:, None].abs()

    def layer(self, dtype):
        parts = self.codes, self.row_scales, dtype, self.block_scales, self.shifts
        layer = packed_layer(self.format.removesuffix("_perm"), *parts)
        if self.order is not None:
            last = torch.zeros_like(layer.codes.data[:1])
            stored = (self.order ^ torch.arange(len(self.order))).int().view(torch.uint8)
            last.view(-1)[: len(stored)] = stored
            layer.codes.data, layer.format = torch.cat([layer.codes.data, last]), self.format
        return layer

    def check(self, found):
        """Allows three roundings in the dtype of `found`."""
        assert found.shape == self.values.shape
        allowed = 1.5 * torch.finfo(found.dtype).eps * self._magnitudes
        wrong = ~((found.double() - self.values).abs() <= allowed)
        assert not wrong.any(), f"{self.format} is wrong at {wrong.nonzero()[0].tolist()}"


def _block_scales(name, format, shape):
    """As they are stored, and as values."""
    if format == "nvfp4":
        stored = pick(name, shape, 0x7F).byte()
        return stored, stored.view(torch.float8_e4m3fn).double()
    if format.startswith("mx"):
        exponents = pick(name, shape, 61) - 30
        return (exponents + 127).byte(), 2.0 ** exponents.double()
    stored = floats(name, shape, torch.float32 if "_f32" in format else torch.float16)
    return stored, stored.double()


@dataclass
class Sample:
    build: Callable  # the unquantized model
    formats: dict  # by layer
    write: Callable

    def contents(self):
        """The quantized weights by layer, and the other tensors by name."""
        model, weights = self.build(), {}
        for name, format in self.formats.items():
            layer = model.get_submodule(name)
            shape = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.T.shape
            weights[name] = Weight(name, format, shape)
        tensors = {
            name: floats(name, tensor.shape, tensor.dtype)
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]
            if name.removesuffix(".weight") not in weights and "rotary" not in name
        }
        return weights, tensors

    def model(self):
        model = self.build()
        weights, tensors = self.contents()
        packed = {}
        for name, weight in weights.items():
            dense = model.get_submodule(name)
            packed[dense] = weight.layer(dense.weight.dtype)
            packed[dense].bias = dense.bias
        for name, module in [*model.named_modules(remove_duplicate=False)]:
            if module in packed:
                model.set_submodule(name, packed[module])
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            tensor.data = tensors.get(name, tensor.data)
        return model


_RAGGED = [
    *("fp3_e2m0", "fp4_e2m1", "fp5_e2m2", "fp6_e3m2", "fp7_e3m3", "fp8_e4m3", "nvfp4", "mxfp4"),
    *("int4_g16_zp", "int4_g32_f32_offset", "int4_g128"),
]
# These are one whole tile each, which keeps the file small.
_WHOLE = [
    *("fp3_e1m1", "fp4_e1m2", "fp4_e3m0", "fp5_e1m3", "fp5_e3m1", "fp5_e4m0", "fp6_e1m4"),
    *("fp6_e2m3", "fp6_e4m1", "fp6_e5m0", "fp7_e1m5", "fp7_e2m4", "fp7_e4m2", "fp7_e5m1"),
    *("fp7_e6m0", "fp8_e5m2", "fp8_e4m3fnuz", "fp8_e5m2fnuz", "int8"),
    *("mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2"),
    *("int4_g128_zp", "int4_g64_offset", "int8_g64_f32_zp", "int8_g32"),
    *("fp8_e4m3_g128_f32", "fp6_e3m2_g16_f32", "fp5_e2m2_g32"),
]
_FORMATS = [*_RAGGED, *_WHOLE]


def _formats():
    return nn.ModuleDict(
        {name: nn.Linear(*(150, 19) if name in _RAGGED else (128, 16), False) for name in _FORMATS}
    )


_HUB_FORMATS = [
    *TWO_LEVEL_FORMATS,
    *("nf4_g64", "fp4_bnb_g64_f32", "int2_g64_zp8", "int5_g32", "int7_g128_f32_zp8"),
    *("uint3_g32_offset", "uint6_g64_f32_offset", "uint7_g128_offset", "uint8_g128_offset"),
    "int4_g32_zp8_perm",
]


def _hub_formats():
    is_ragged = ("q4_k", "int4_g32_zp8_perm").__contains__
    shapes = {name: (150, 19) if is_ragged(name) else (128, 16) for name in _HUB_FORMATS}
    return nn.ModuleDict({name: nn.Linear(*shape, False) for name, shape in shapes.items()})


_COMPACT_FORMATS = [*NESTED_FORMATS, "int2_g32_zp4", "int3_g16_f32_zp4"]


def _compact_formats():
    return nn.ModuleDict({name: nn.Linear(150, 19, False) for name in _COMPACT_FORMATS})


def _mlp():
    layers = nn.Linear(131, 9), nn.ReLU(), nn.Linear(9, 17, False), nn.Linear(17, 3)
    return nn.Sequential(*layers).bfloat16()


def _shared():
    model = nn.ModuleDict({"embedding": nn.Embedding(5, 12), "head": nn.Linear(12, 5, False)})
    model.head.weight = model.embedding.weight
    model["first"] = model["second"] = nn.Linear(12, 12)
    model.register_buffer("shift", torch.zeros(12))
    model.register_buffer("frequencies", torch.zeros(6), persistent=False)
    return model.half()


def _llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=19,
        hidden_size=12,
        intermediate_size=20,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


def _gpt2():
    """Its weights are [K, N], and its head is tied."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=9, n_embd=6, n_layer=1, n_head=2, n_positions=4, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def _flux():
    import diffusers

    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=0,
        num_single_layers=1,
        attention_head_dim=6,
        num_attention_heads=1,
        joint_attention_dim=133,
        pooled_projection_dim=5,
        axes_dims_rope=(2, 2, 2),
    ).half()


_MLP = {"0": "fp6_e3m2", "2": "int4_g32_zp"}
SAMPLES = {
    "formats.safetensors": Sample(_formats, {name: name for name in _FORMATS}, fpx.save),
    "hub_formats.safetensors": Sample(_hub_formats, {n: n for n in _HUB_FORMATS}, fpx.save),
    "compact_formats.safetensors": Sample(
        _compact_formats, {n: n for n in _COMPACT_FORMATS}, fpx.save
    ),
    "shared.safetensors": Sample(_shared, {"first": "fp6_e2m3"}, fpx.save),
    "state_dict.safetensors": Sample(_mlp, _MLP, lambda m, path: save_file(m.state_dict(), path)),
    "state_dict.pt": Sample(_mlp, _MLP, lambda model, path: torch.save(model.state_dict(), path)),
    "module.pt": Sample(_mlp, _MLP, torch.save),
    "llama": Sample(
        _llama,
        {
            "model.layers.0.self_attn.q_proj": "fp6_e3m2",
            "model.layers.0.mlp.down_proj": "nvfp4",
            "lm_head": "fp6_e3m2",
        },
        lambda model, path: model.save_pretrained(path, max_shard_size=5000),
    ),
    "gpt2": Sample(
        _gpt2,
        {"transformer.h.0.attn.c_attn": "int4_g128", "transformer.h.0.attn.c_proj": "int4_g128"},
        lambda model, path: model.save_pretrained(path),
    ),
    "flux": Sample(
        _flux,
        {"context_embedder": "mxfp4", "single_transformer_blocks.0.proj_mlp": "fp5_e2m2"},
        lambda model, path: model.save_pretrained(path),
    ),
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, sample in SAMPLES.items():
        if not (FOLDER / name).exists():
            sample.write(sample.model(), FOLDER / name)
