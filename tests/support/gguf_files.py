"""Writes GGUF files of random blocks. The gguf package's decoder gives their values."""

import gguf
import numpy as np
import torch

TYPES = gguf.GGMLQuantizationType
LLAMA = {
    "block_count": 1,
    "context_length": 64,
    "embedding_length": 256,
    "feed_forward_length": 256,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}


def blocks(type, *shape):
    """The type, its bytes, and their float32 values, which are all below 1."""
    size, nbytes = gguf.GGML_QUANT_SIZES[TYPES[type]]
    count, kept = np.prod(shape) // size, np.empty((0, nbytes), np.uint8)
    while len(kept) < min(count, 200):
        data = torch.randint(256, (1000, nbytes), dtype=torch.uint8).numpy()
        if type == "TQ2_0":
            data[:, :64] &= ~(data[:, :64] << 1 & 0xAA)  # 3 is no code
        if type == "NVFP4":
            data[:, :4] &= 0x1F
        with np.errstate(all="ignore"):
            peaks = np.abs(gguf.dequantize(data, TYPES[type])).max(1)
        kept = np.concatenate([kept, data[(peaks < 1) & (peaks > 1e-20)]])
    data = kept[torch.randint(len(kept), (count,)).numpy()]
    data = data.reshape(*shape[:-1], -1) if shape[-1] % size == 0 else data
    return TYPES[type], data, torch.from_numpy(gguf.dequantize(data, TYPES[type])).view(shape)


def write_gguf(path, tensors, architecture="test", metadata=None, **options):
    """A tensor is a torch tensor, or the result of `blocks`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            writer.add_tensor(name, tensor.numpy())
        else:
            writer.add_tensor(name, tensor[1], raw_dtype=tensor[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_tensors(type="Q4_K"):
    rows = {"attn_q": 256, "attn_k": 128, "attn_v": 128, "attn_output": 256}
    rows |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), 256)
    rows = {f"blk.0.{name}": count for name, count in rows.items()} | {"token_embd": 40}
    norms = ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm")
    tensors = {f"{name}.weight": blocks(type, count, 256) for name, count in rows.items()}
    return tensors | {f"{name}.weight": torch.rand(256) for name in norms}


def write_llama(path, tensors, settings=None, **options):
    metadata = {f"llama.{key}": value for key, value in (LLAMA | (settings or {})).items()}
    metadata["tokenizer.ggml.tokens"] = [f"t{index}" for index in range(5000)]
    return write_gguf(path, tensors, "llama", metadata, **options)
