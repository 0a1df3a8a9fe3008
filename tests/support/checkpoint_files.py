"""Writes random layers as other tools store them, from their conventions, not from our reader."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import save_file
from support.reference import Case, value_table
from torch import nn

import torch_fpx_backend as fpx

E4M3 = torch.float8_e4m3fn


@dataclass
class Stored:
    parts: dict  # the layer's tensors
    weight: torch.Tensor  # float64
    config: dict | None = None  # the quantization_config of config.json
    header: dict = field(default_factory=dict)
    others: dict = field(default_factory=dict)  # tensors outside the layer

    def named(self, layer="layer"):
        return {f"{layer}.{name}": tensor for name, tensor in self.parts.items()} | self.others

    def write(self, folder):
        return write(folder, self.named(), self.config, self.header)

    def model(self, device="cpu", dtype=torch.float32):
        rows, depth = self.weight.shape
        return nn.ModuleDict({"layer": nn.Linear(depth, rows, False, device, dtype)})

    def check(self, folder, device="cpu", **options):
        model = self.model(device)
        fpx.load_(model, self.write(folder), **options)
        check_layer(model.layer, self.weight)
        return model.layer

    def check_refused(self, folder, match, **options):
        path = self.write(folder)
        for strict in (True, False):
            with refused(model := self.model(), match, path):
                fpx.load_(model, path, strict=strict, **options)


def write(folder, tensors, config=None, header=None):
    path = folder / "model.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, header or None)
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return path


def write_shards(folder, tensors, stem="model"):
    """Deals the tensors out in turn, so that every layer lies in several shards."""
    shards = {name: f"{stem}-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        own = {name: tensors[name].contiguous() for name in tensors if shards[name] == shard}
        save_file(own, folder / shard)
    index = folder / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return index


def check_layer(layer, weight):
    """Three float32 roundings at most: a reciprocal and two products."""
    assert type(layer) is fpx.FpxLinear
    weight = weight.to(layer.codes.device)
    torch.testing.assert_close(
        layer.dequantize(torch.float32).double(), weight, rtol=2**-22, atol=0
    )
    x = torch.randn(3, layer.in_features, device=weight.device, dtype=layer.weight.dtype)
    Case(layer, weight).check(x)


def as_bytes(tensor):
    flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
    return None if tensor.is_meta else flat.cpu().view(torch.uint8).tolist()


def contents(model):
    """Equal for two models only if they are the same bit for bit."""
    tensors = model.state_dict() | dict(model.named_buffers())
    return (
        {name: type(module) for name, module in model.named_modules()},
        {name: (t.dtype, t.shape, as_bytes(t)) for name, t in tensors.items()},
    )


@contextmanager
def refused(model, match, path=""):
    before, parameters = contents(model), [*model.parameters()]
    with pytest.raises(ValueError, match=match) as caught:
        yield caught
    assert str(path) in str(caught.value)
    assert contents(model) == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def json_tensor(value):
    return torch.tensor([*json.dumps(value).encode()], dtype=torch.uint8)


def bit_stream(codes, bits, word=8):
    """Code k starts at bit k * bits of its row, which is padded to whole words."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = nn.functional.pad(stream, (0, -stream.shape[1] % word)).unflatten(1, (-1, word))
    return (stream << torch.arange(word)).sum(-1).to(torch.uint8 if word == 8 else torch.int32)


def padded(matrix, rows, columns):
    return nn.functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))


def swizzle(scales):
    scales = padded(scales, 128, 4)
    r, c = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    tile = r // 128 * (scales.shape[1] // 4) + c // 4
    offset = 512 * tile + 16 * (r % 32) + 4 * (r // 32 % 4) + c % 4
    flat = torch.zeros(scales.numel(), dtype=torch.uint8)
    flat[offset] = scales
    return flat.view(scales.shape)


def spread(grid, block, rows, depth):
    return grid.double()[torch.arange(rows) // block[0]][:, torch.arange(depth) // block[1]]


def grid_shape(block, rows, depth):
    return -(-rows // block[0]), -(-depth // block[1])


def nibbles(codes, high_first):
    even, odd = codes[:, 0::2], codes[:, 1::2]
    return (even * 16 + odd if high_first else odd * 16 + even).byte()


def compressed_tensors_config(targets=("Linear",), **weights):
    group = {"targets": [*targets], "weights": weights, "input_activations": None}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def quark_config(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, "algo_config": None}


def modelopt_config(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def nvfp4(rows=40, depth=96, *, high_first=False, swizzled=False, pads=False):
    """With the names of ModelOpt and ComfyUI."""
    codes = torch.randint(16, (rows, depth))
    scales = torch.randint(0x7F, grid_shape((1, 16), rows, depth), dtype=torch.uint8)
    scale = (torch.rand(()) + 0.5) / 2688
    weight = value_table("fp4_e2m1")[codes] * spread(scales.view(E4M3), (1, 16), rows, depth)
    if pads:
        codes, scales = padded(codes, 16, 16), padded(scales, 16, 1)
    parts = {
        "weight": nibbles(codes, high_first),
        "weight_scale": (swizzle(scales) if swizzled else scales).view(E4M3),
        "weight_scale_2": scale,
    }
    return Stored(parts, weight * scale.double())


def comfy_nvfp4(rows=40, depth=96):
    return nvfp4(rows, depth, high_first=True, swizzled=True, pads=True)


def compressed_nvfp4(rows=40, depth=96):
    stored, divisor = nvfp4(rows, depth), torch.rand(1) * 2000 + 2000
    parts = stored.parts
    parts |= {"weight_packed": parts.pop("weight"), "weight_global_scale": divisor}
    weight = stored.weight / parts.pop("weight_scale_2").double() / divisor.double()
    config = compressed_tensors_config(
        type="float", num_bits=4, strategy="tensor_group", group_size=16
    )
    return Stored(parts, weight, config)


def mx(element="fp4_e2m1", name="weight", rows=40, depth=96, *, high_first=False, swizzled=False):
    """As Quark stores it, or under the name weight_packed as compressed-tensors does."""
    table, bits = value_table(element), int(element[2])
    codes = torch.randint(len(table), (rows, depth))
    scales = torch.randint(115, 128, grid_shape((1, 32), rows, depth), dtype=torch.uint8)
    weight = table[codes] * 2 ** (spread(scales, (1, 32), rows, depth) - 127)
    parts = {
        name: nibbles(codes, high_first) if bits == 4 else bit_stream(codes, bits),
        "weight_scale": swizzle(scales) if swizzled else scales,
    }
    if name == "weight_packed":
        config = compressed_tensors_config(
            type="float", num_bits=4, strategy="group", group_size=32
        )
    else:
        dtype = "fp4" if bits == 4 else element
        config = quark_config(
            dtype=dtype, qscheme="per_group", ch_axis=-1, group_size=32, scale_format="e8m0"
        )
    return Stored(parts, weight, config)


def fp8(block=None, shape=None, name="weight_scale", scale_dtype=torch.float32, **options):
    """No block is one scale for the tensor, and a block's None is all of K."""
    rows, depth = options.get("size", (136, 288))
    codes = (torch.randn(rows, depth) * 60).clamp(-448, 448).to(options.get("dtype", E4M3))
    block = (rows, depth) if block is None else (block[0], block[1] or depth)
    if scale_dtype.itemsize == 1:
        exponents = torch.randint(112, 122, grid_shape(block, rows, depth), dtype=torch.uint8)
        scales, values = exponents.view(scale_dtype), 2 ** (exponents.double() - 127)
    else:
        scales = values = ((torch.rand(grid_shape(block, rows, depth)) + 0.1) / 448).to(scale_dtype)
    parts = {"weight": codes, name: scales if shape is None else scales.reshape(shape)}
    weight = codes.double() * spread(values, block, rows, depth)
    return Stored(parts, weight, options.get("config"))


def bare_fp8(dtype=E4M3):
    codes = torch.randn(40, 96).to(dtype)
    return Stored({"weight": codes}, codes.double())


def integers(bits=4, group=32, symmetric=True, packed=True, rows=44, depth=256):
    """As compressed-tensors stores them. No group is one scale a row."""
    half, block = 2 ** (bits - 1), (1, group or depth)
    codes = torch.randint(-half, half, (rows, depth))
    scales = ((torch.rand(grid_shape(block, rows, depth)) + 0.1) / half).bfloat16()
    zeros = torch.randint(-half, half, scales.shape) * (not symmetric)
    parts = {"weight_scale": scales}
    if packed:
        parts["weight_packed"] = bit_stream(codes + half, bits, 32)
        parts["weight_shape"] = torch.tensor([rows, depth])
    else:
        parts["weight"] = codes.to(torch.int8)
    if not symmetric:
        points = bit_stream(zeros.T + half, bits, 32).T if packed else zeros.to(torch.int8)
        parts["weight_zero_point"] = points
    weight = (codes - spread(zeros, block, rows, depth)) * spread(scales, block, rows, depth)
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    config = compressed_tensors_config(type="int", num_bits=bits, symmetric=symmetric, **strategy)
    return Stored(parts, weight, config)


def with_layers(shapes):
    """A linear layer for each matrix, and a convolution for each other shape, by dotted names."""
    model = nn.Module()
    for name, shape in shapes.items():
        module, (*owners, last) = model, name.split(".")
        for owner in owners:
            if not hasattr(module, owner):
                module.add_module(owner, nn.Module())
            module = getattr(module, owner)
        rows, depth, *kernel = shape
        layer = (
            nn.Conv2d(depth, rows, kernel, bias=False) if kernel else nn.Linear(depth, rows, False)
        )
        module.add_module(last, layer)
    return model
