"""Undoes what llama.cpp's converter does to a transformers model.

The gguf package knows the names. transformers knows, for the architectures that it supports, which
rows were moved and which values changed.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._base.optional import in_one_line, need
from ..._foreign.lazy import LazyWeight, Rows
from ..._kinds.recognize import forms_of, kind_of
from ..contents import join
from ..places import Places
from ..readers.gguf import GgufFile
from .transformers_names import convert, without_ignored

ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# A joined tensor's parts in order, by their names in a module and in other files.
_FUSED = {
    "attn_qkv": {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v"},
    "attn_qkv_gate": {"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate"},
    "ssm_beta_alpha": {"in_proj_b": "ssm_beta", "in_proj_a": "ssm_alpha"},
}


def has_llama_cpp_names(file: GgufFile) -> bool:
    return any(re.match(r"(enc\.|dec\.)?blk\.\d|token_embd\.", name) for name in file.tensors)


def check_architecture(file: GgufFile) -> None:
    """Another one may have moved rows under the usual names, and would load wrong."""
    architecture = file.architecture
    if file.metadata.get("falcon.attention.head_count_kv", 1) != 1:
        raise ValueError("transformers does not undo the order of this Falcon's attention heads")
    known = {*need("transformers.integrations.gguf.gguf_conversion_mapping").GGUF_ARCHS}
    known |= {*need("transformers.integrations.ggml").GGUF_CONFIG_MAPPING, "t5encoder"}
    if re.sub("[-_]", "", architecture) not in {re.sub("[-_]", "", each) for each in known}:
        raise ValueError(f"transformers has no mapping for the GGUF architecture {architecture!r}")


def from_llama_cpp(file: GgufFile, places: Places) -> dict[str, Tensor]:
    model: Any = places.modules[""]
    check_architecture(file)
    tensors = dict(file.tensors)
    _take_rope_factors(tensors, model.config)
    _split_fused(tensors, places)
    _drop_shared_keys(tensors, model.config)
    mappings = need("transformers.integrations.gguf.gguf_conversion_mapping").GGUF_ARCHS
    if file.architecture in mappings:
        return convert(tensors, mappings[file.architecture](model.config), places)

    legacy = need("transformers.modeling_gguf_pytorch_utils")
    config = model.config.to_dict() | {"hidden_size": model.config.hidden_size}
    processor = legacy.TENSOR_PROCESSORS.get(file.architecture, legacy.TensorProcessor)(config)
    named = dict(_take_experts(tensors, places)) | dict(_take_router_scales(tensors, places))
    for name, stored in _stored_names(file, processor, places):
        if stored in tensors and name not in named:
            with in_one_line(f"{stored} does not fit the model's {name}", ValueError):
                named[name] = _process(processor, stored, tensors.pop(stored))
    for name in tensors:
        # Only NVFP4's is applied, and that has been taken.
        if name.endswith(".scale") and f"{name.removesuffix('scale')}weight" in file.tensors:
            raise ValueError(f"{name} may change the result, and is not supported")
    return without_ignored(tensors, places) | named


def _stored_names(file: GgufFile, processor: Any, places: Places) -> Iterator[tuple[str, str]]:
    """Each of the model's names, with those that the file may have for it."""
    gguf = need("gguf")
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture not in kinds:
        raise ValueError(f"the gguf package does not know the architecture {file.architecture!r}")
    numbers = (int(n) for name in places.modules for n in name.split(".") if n.isdecimal())
    names = gguf.get_tensor_name_map(kinds[file.architecture], max(numbers, default=0) + 1)
    prefix = places.modules[""].base_model_prefix
    for name in places.tensors:
        stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()  # type: ignore[union-attr]
        parts = stem.split(".")
        # The table has some models with their head, and some without.
        stems = [stem, f"{prefix}.{stem}", *(".".join(parts[i:]) for i in range(1, len(parts)))]
        if stored := next(filter(None, map(names.get_name, stems)), None):
            yield from ((name, stored + each) for each in ([suffix] if suffix else ["", ".weight"]))
        else:
            others: dict[str, str] = {}
            processor.perform_fallback_tensor_mapping(others, suffix, "", name)
            yield from ((name, stored) for stored in others)


def _process(processor: Any, name: str, tensor: Tensor) -> Tensor:
    """A processor works on NumPy arrays. In place of a quantized weight it gets its rows' ids."""
    if name == "output.weight":  # One would copy it, and none changes it.
        return tensor
    if not isinstance(tensor, LazyWeight):
        values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        result = processor.process(weights=values, name=name).weights
        return tensor if result is values else torch.from_numpy(result)
    if tensor.rows is None or tensor.dim() != 2:
        raise ValueError("only a matrix may be quantized")
    numbers = torch.arange(len(tensor), dtype=torch.int32)[:, None].expand(tensor.shape).numpy()
    result = torch.from_numpy(processor.process(weights=numbers, name=name).weights)
    axis = 0 if result.stride(0) == 0 else 1
    ids = tensor.rows.ids.flatten()[result.narrow(axis, 0, 1)]
    return LazyWeight(result.shape, tensor.sources, Rows(ids, axis))


def _take_experts(tensors: dict[str, Tensor], places: Places) -> Iterator[tuple[str, Tensor]]:
    """The file stacks gate and up apart, each as [E, N, K]. The module says how it wants them."""
    module: Any
    for name, module in places.modules.items():
        if kind_of(module) != "experts" or not (block := re.search(r"\.(\d+)\.", f".{name}")):
            continue
        for attribute in forms_of(module):
            for suffix, own in ((".weight", attribute), (".bias", f"{attribute}_bias")):
                projection = attribute.removesuffix("_proj")
                fused, *apart = (
                    f"blk.{block[1]}.ffn_{each}_exps{suffix}"
                    for each in (projection, *projection.split("_"))
                )
                keys = [fused] if fused in tensors else apart
                if not all(key in tensors for key in keys):
                    continue
                with in_one_line(f"{' and '.join(keys)} do not make {own}", ValueError):
                    stack = torch.cat([tensors.pop(key) for key in keys], 1)
                    if len(apart) == 2 and not module.is_concatenated:
                        stack = stack[:, torch.arange(stack.shape[1]).view(2, -1).T.flatten()]
                    is_transposed = module.is_transposed and suffix == ".weight"
                    yield join(name, own), stack.transpose(1, 2) if is_transposed else stack


def _take_router_scales(tensors: dict[str, Tensor], places: Places) -> Iterator[tuple[str, Tensor]]:
    """The file has a router's own parameters as the scales of the matrices that they multiply."""
    stems = {"scale": "ffn_gate_inp", "per_expert_scale": "ffn_down_exps"}
    for name in places.tensors:
        found = re.search(r"\.(\d+)\.router\.(scale|per_expert_scale)$", name)
        if found and (key := f"blk.{found[1]}.{stems[found[2]]}.scale") in tensors:
            yield name, tensors.pop(key)


def _split_fused(tensors: dict[str, Tensor], places: Places) -> None:
    """The converter may join the rows of projections that read the same input."""
    for name, module in places.modules.items():
        if not (block := re.search(r"\.(\d+)\.", f".{name}")):
            continue
        for (fused, parts), suffix in itertools.product(_FUSED.items(), (".weight", ".bias")):
            key = f"blk.{block[1]}.{fused}{suffix}"
            sizes = [getattr(getattr(module, own, None), "out_features", 0) for own in parts]
            if key in tensors and all(sizes):
                with in_one_line(f"{key} does not fit the model's {name}", ValueError):
                    for stem, rows in zip(
                        parts.values(), tensors.pop(key).split(sizes), strict=True
                    ):
                        tensors.setdefault(f"blk.{block[1]}.{stem}{suffix}", rows)


def _drop_shared_keys(tensors: dict[str, Tensor], config: Any) -> None:
    """Layers that reuse an earlier layer's keys and values may have unused weights for them."""
    for back in range(getattr(config, "num_kv_shared_layers", None) or 0):
        for stem in ("attn_k", "attn_v", "attn_k_norm"):
            tensors.pop(f"blk.{config.num_hidden_layers - 1 - back}.{stem}.weight", None)


def _take_rope_factors(tensors: dict[str, Tensor], config: Any) -> None:
    """llama.cpp stores a scaled rotary embedding as divisors, where transformers has settings."""
    factors = {name: tensors.pop(name) for name in ROPE_FACTORS if name in tensors}
    settings = getattr(config, "rope_parameters", None) or {}
    if not factors or "rope_type" not in settings:  # Each type of layer has its own.
        return
    divisors = factors.get(ROPE_FACTORS[0])
    if settings["rope_type"] != "default" and divisors is None:
        return
    if settings["rope_type"] != "default" and type(divisors) is Tensor:
        compute = need("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS[
            settings["rope_type"]
        ]
        own = compute(config)[0]
        plain = settings["rope_theta"] ** -(torch.arange(len(own)) / len(own))
        if divisors.shape == own.shape and torch.allclose(plain / own, divisors.float(), 1e-3):
            return
    raise ValueError(
        f"{next(iter(factors))} scales the rotary embedding in a way that the model's config does "
        "not. Use the config of the original model"
    )
