"""A weight whose columns are stored in another order is used like any other."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.experts_case import ExpertsCase
from support.quantized_weight import quantized, values
from support.reference import DTYPES, Case, dequantized_twin
from torch import nn

import torch_fpx_backend as fpx
from torch_fpx_backend._formats.exact import pack_groups

FORMAT = "int4_g32_zp8_perm"


def permuted_case(size_n, size_k, dtype, device):
    q = torch.randint(16, (size_n, size_k), dtype=torch.uint8, device=device)
    scales = torch.randn(size_n, -(-size_k // 32), device=device).half() / 32
    points = torch.randint(16, scales.shape, device=device)
    groups = torch.randperm(size_k, device=device) // 32
    packed = pack_groups("int4", q, scales, 32, zero_points=points, group_indices=groups)
    layer = fpx.FpxLinear(size_k, size_n, True, device, dtype, format=FORMAT)
    layer.codes.data, layer.scales.data = packed.codes, packed.scales.view(torch.int32)
    nn.init.normal_(layer.bias)
    return Case(layer, (q - points[:, groups]).double() * scales[:, groups])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_gradients_and_rows(dtype, device):
    case = permuted_case(37, 200, dtype, device)
    layer, case.is_fused = case.layer, dtype != torch.float32
    assert torch.equal(layer.dequantize(dtype), case.weight.to(dtype))
    for shape in ((200,), (0, 200), (3, 7, 200)):
        case.check(torch.randn(shape, device=device, dtype=dtype))
    case.check(torch.randn(11, 203, device=device, dtype=dtype)[:, 3:])

    x = torch.zeros(37, 200, device=device, dtype=dtype, requires_grad=True)
    layer(x).backward(torch.eye(37, device=device, dtype=dtype))
    assert torch.equal(x.grad, case.weight.to(dtype))

    indices = torch.tensor([[36, 0], [5, 36]], device=device)
    weight = (layer.codes, layer.scales, FORMAT, 200, str(dtype).removeprefix("torch."))
    assert torch.equal(torch.ops.fpx.embedding(indices, *weight), case.weight[indices].to(dtype))
    with pytest.raises(ValueError, match="the weight has K=200"):
        layer(x[:, :199])


def test_a_new_layer_is_zero(device):
    assert not fpx.FpxLinear(200, 5, device=device, format=FORMAT).dequantize().any()


class Mlp(nn.Module):
    def __init__(self, dtype, device):
        super().__init__()
        self.gate, self.up, self.down = (
            permuted_case(*shape, dtype, device).layer for shape in ((96, 64), (96, 64), (64, 96))
        )

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@torch.no_grad()
def test_compiled_layers_keep_their_own_orders(device):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    x = torch.randn(5, 64, device=device, dtype=dtype)
    # The second model reuses the first one's graph.
    for model in (Mlp(dtype, device), Mlp(dtype, device)):
        found = torch.compile(model, backend="fpx", fullgraph=True, options={"strict": True})(x)
        expected = dequantized_twin(model).double()(x.double())
        assert (found - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()
    assert "residual" in str(fpx.explain(model, x))


def test_quantizing_groups_columns_of_like_size():
    weight = torch.randn(40, 256)
    weight[:, ::8] *= 30
    ordered, plain = ((values(weight, f) - weight).norm() for f in (FORMAT, "int4_g32_zp8"))
    assert ordered < 0.95 * plain


def test_it_is_saved_and_a_damaged_order_is_refused(tmp_path):
    layer, path = quantized(torch.randn(20, 200), FORMAT), tmp_path / "layer.safetensors"
    fpx.save(layer, path)
    fpx.load_(loaded := nn.Linear(200, 20), path)
    assert torch.equal(loaded.dequantize(), layer.dequantize())

    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), load_file(path)
    tensors["codes"][-1, 0, 2] = 0x7F
    layer.codes.data = tensors["codes"]
    assert layer(torch.ones(200)).isfinite().all()
    save_file(tensors, path := tmp_path / "damaged.safetensors", metadata)
    with pytest.raises(ValueError, match="no permutation"):
        fpx.load_(nn.Linear(200, 20), path)


def test_ops_that_would_ignore_the_order_refuse_it():
    layer = quantized(torch.randn(16, 128), FORMAT)
    with pytest.raises((ValueError, RuntimeError), match="columns are permuted"):
        torch.ops.fpx.requantize([layer.codes], [layer.scales], FORMAT, 128, "int8")
    experts = ExpertsCase("int4_g32_zp8", torch.float32, 2, 16, 128)
    experts.format = FORMAT
    with pytest.raises((ValueError, RuntimeError), match="columns are permuted"):
        experts.run()
