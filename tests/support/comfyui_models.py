"""Small random models in the files that ComfyUI's users have."""

import pytest
import torch

import torch_fpx_backend as fpx

WIDTH = 256


def _linears(shapes):
    tensors = {}
    for name, (size_n, size_k) in shapes.items():
        tensors[f"{name}.weight"] = torch.randn(size_n, size_k) / size_k**0.5
        tensors[f"{name}.bias"] = torch.randn(size_n) / 10
    return tensors


def flux(depth):
    """It reads CLIP's tokens, where the real one reads T5's."""
    w, last = WIDTH, "final_layer"
    shapes = {"img_in": (w, 64), "txt_in": (w, 768), f"{last}.linear": (64, w)}
    shapes[f"{last}.adaLN_modulation.1"] = (2 * w, w)
    for name, size in (("time_in", 256), ("vector_in", 768), ("guidance_in", 256)):
        shapes |= {f"{name}.in_layer": (w, size), f"{name}.out_layer": (w, w)}
    single = {"linear1": (7 * w, w), "linear2": (w, 5 * w), "modulation.lin": (3 * w, w)}
    double = {"mod.lin": (6 * w, w), "attn.qkv": (3 * w, w), "attn.proj": (w, w)}
    double |= {"mlp.0": (4 * w, w), "mlp.2": (w, 4 * w)}
    blocks, norms = {}, {}
    for index in range(depth):
        blocks[f"single_blocks.{index}."] = single
        blocks |= {f"double_blocks.{index}.{stream}_": double for stream in ("img", "txt")}
    for prefix, parts in blocks.items():
        shapes |= {prefix + name: shape for name, shape in parts.items()}
        norm = prefix + ("norm" if parts is single else "attn.norm")
        norms |= {f"{norm}.{name}_norm.scale": torch.ones(128) for name in ("query", "key")}
    return _linears(shapes) | norms


def clip_l():
    shapes, tensors = {}, {"logit_scale": torch.tensor(1.0)}
    norms = ["text_model.final_layer_norm"]
    for prefix in (f"text_model.encoder.layers.{index}" for index in range(12)):
        shapes |= {f"{prefix}.self_attn.{name}_proj": (768, 768) for name in (*"qkv", "out")}
        shapes |= {f"{prefix}.mlp.fc1": (3072, 768), f"{prefix}.mlp.fc2": (768, 3072)}
        norms += [f"{prefix}.layer_norm1", f"{prefix}.layer_norm2"]
    for name in norms:
        tensors |= {f"{name}.weight": torch.ones(768), f"{name}.bias": torch.zeros(768)}
    for name, rows in (("token", 49408), ("position", 77)):
        tensors[f"text_model.embeddings.{name}_embedding.weight"] = torch.randn(rows, 768)
    return tensors | _linears(shapes) | {"text_projection.weight": torch.eye(768)}


def t5(width, hidden, blocks, vocabulary):
    """By llama.cpp's names, and with transformers' beside them."""
    names = {"token_embd": ("shared", (vocabulary, width))}
    names["enc.output_norm"] = ("encoder.final_layer_norm", (width,))
    bias = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias"
    names["enc.blk.0.attn_rel_b"] = (bias, (32, width // 64))
    for index in range(blocks):
        parts = {f"attn_{c}": (f"0.SelfAttention.{c}", (width, width)) for c in "qkvo"}
        parts |= {"attn_norm": ("0.layer_norm", (width,)), "ffn_norm": ("1.layer_norm", (width,))}
        parts["ffn_up"] = ("1.DenseReluDense.wi", (hidden, width))
        parts["ffn_down"] = ("1.DenseReluDense.wo", (width, hidden))
        for name, (original, shape) in parts.items():
            names[f"enc.blk.{index}.{name}"] = (f"encoder.block.{index}.layer.{original}", shape)
    tensors = {
        f"{name}.weight": torch.randn(shape) / (shape[-1] ** 0.5 if len(shape) > 1 else 4)
        for name, (_, shape) in names.items()
    }
    return tensors, {
        f"{name}.weight": f"{original}.weight" for name, (original, _) in names.items()
    }


def lora(shapes, rank, up="lora_up", down="lora_down"):
    tensors = {}
    for name, (size_n, size_k) in shapes.items():
        tensors[f"{name}.{down}.weight"] = torch.randn(rank, size_k) / size_k**0.5
        tensors[f"{name}.{up}.weight"] = torch.randn(size_n, rank) / 20
        tensors[f"{name}.alpha"] = torch.tensor(rank / 2)
    return tensors


def is_wide_linear(name, tensor):
    return tensor.dim() == 2 and min(tensor.shape) >= 128 and "embedding" not in name


def twin(tensors, format="fp6_e2m3"):
    return {
        name: fpx.dequantize(fpx.pack(each, format)) if is_wide_linear(name, each) else each
        for name, each in tensors.items()
    }


def scaled_fp8(tensors):
    """The file's tensors, and their values."""
    stored, values = tensors | {"scaled_fp8": torch.zeros(0).to(torch.float8_e4m3fn)}, {**tensors}
    for name, each in tensors.items():
        if is_wide_linear(name, each):
            scale = stored[name.replace(".weight", ".scale_weight")] = each.abs().max() / 448
            stored[name.replace(".weight", ".scale_input")] = torch.tensor(0.5)
            stored[name] = (each / scale).to(torch.float8_e4m3fn)
            values[name] = stored[name].float() * scale
    return stored, values


def write_gguf(path, architecture, tensors):
    """Matrices get Q4_0. Returns the values as the gguf package reads them."""
    gguf = pytest.importorskip("gguf")
    writer, values, kind = gguf.GGUFWriter(path, architecture), {}, gguf.GGMLQuantizationType.Q4_0
    for name, each in tensors.items():
        if each.dim() == 2 and each.shape[1] % 32 == 0:
            blocks = gguf.quants.quantize(each.numpy(), kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
            each = torch.from_numpy(gguf.quants.dequantize(blocks, kind))
        else:
            writer.add_tensor(name, each.numpy())
        values[name] = each
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
