"""Each model of transformers that has experts matches its dequantized twin, or is refused by name.

The models are found in the installed library, and made tiny by the names of their sizes.
"""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from support.kinds import assert_near, packed_names, quantize_beside_twin
from torch import nn

import torch_fpx_backend as fpx

# One of each variant of the experts' interface, and two that do without it.
SAMPLE = ["qwen3_moe", "gpt_oss", "nemotron_h", "ergo", "beam", "aria", "llama4", "jetmoe"]
STACKS_EXPERTS = re.compile(
    r"^@use_experts_implementation|^class \w*Expert\w*\(.*\n(( .*)?\n)*? .*= nn\.Parameter", re.M
)
LAYERS = 4
SIZES = {
    r"num_experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts": 2,
    r"(n|num|topk)_group|(moe_)?n(um)?_shared_experts": 1,
    r"(moe_)?n(um)?_(local_|routed_)?experts|zero_expert_num": 4,
    r"hidden_size|d_model|vocab_size\w*|\w*[qv]_lora_rank": 64,
    r"\w*(intermediate_size\w*|ffn_hidden_size|ffn_dim)": 40,
    r"(swa_)?num_(attention|key_value)_heads|(kv_|index_|mamba_)?n_heads|index_kv_heads": 4,
    r"num_hidden_layers|n_layers|num_layers": LAYERS,
    r"first_k_dense_replace|num_dense_layers": 1,
}
# For the defaults that are None, or that no model can be built from.
FILLED = {
    "head_dim": 128,
    "index_head_dim": 128,
    "index_topk": 4,
    "sliding_window": 4,
    "layer_types": ["full_attention"] * LAYERS,
    "mlp_layer_types": ["sparse"] * LAYERS,
}
# What the default config of one model needs besides.
QUIRKS = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "dbrx": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "ernie4_5_vl_moe": {"head_dim": 128},
    "glm4v_moe": {"head_dim": 128},
    "kolibri1_1": {"num_hidden_layers": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
}
NEED_ALL_LAYERS = ("dots3_note", "kolibri1_1", "mistral_large4")
FORCED = {"enable_moe_block": True, "mamba_d_head": 32, "pad_token_id": 0}


def packages():
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    return sorted({file.parent.name for file in files if STACKS_EXPERTS.search(file.read_text())})


def shrink(config, package):
    own, layers = vars(config), getattr(config, "num_hidden_layers", None)
    for name, value in own.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, package)
        elif package in NEED_ALL_LAYERS and (name == "num_hidden_layers" or type(value) is list):
            continue
        elif name in FORCED:
            own[name] = FORCED[name]
        elif isinstance(value, list):
            kept = value[: LAYERS - 1] + value[-1:] if len(value) == layers else value
            own[name] = [size or each for each in kept]
        elif size and (value is None or (type(value) is int and value > 0)):
            own[name] = size
        elif value is None:
            own[name] = FILLED.get(name)
    for name, value in QUIRKS.get(package, {}).items():
        setattr(config, name, value)
    return config


def stacks_of(model):
    return {
        name: module
        for name, module in model.named_modules()
        if re.search("Experts|ExpertGLU", type(module).__name__)
        if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    }


def base_models(package):
    """Tiny ones with experts, on the meta device."""
    module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    for name, kind in vars(module).items():
        is_model = inspect.isclass(kind) and issubclass(kind, transformers.PreTrainedModel)
        if is_model and name.endswith("Model") and "PreTrained" not in name:
            config = kind.__init__.__annotations__.get("config", kind.config_class)
            if (
                inspect.isclass(config)
                and "input_ids" in inspect.signature(kind.forward).parameters
            ):
                with torch.device("meta"):
                    model = kind._from_config(
                        shrink(config(), package), experts_implementation="eager"
                    )
                if stacks_of(model):
                    yield model


def run(model):
    return model(input_ids=torch.arange(1, 13).view(2, 6), use_cache=False)[0]


@pytest.mark.parametrize(
    "package",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in SAMPLE)) for name in packages()],
)
@torch.no_grad()
def test_a_tiny_model(package):
    empty = next(base_models(package))
    model = type(empty)._from_config(empty.config, experts_implementation="eager").eval()
    stacks, calls = stacks_of(model), []
    for parameter in nn.ModuleList(stacks.values()).parameters():
        nn.init.normal_(parameter, std=0.2)
    twin = quantize_beside_twin(model, include=["experts"])
    reasons = {
        layer.name: layer.reason for layer in fpx.quantize_(model, include=["experts"]).skipped
    }
    packed = {name.rpartition(".")[0] for name in packed_names(model)}
    for name, module in stacks.items():
        if name not in packed:
            assert not hasattr(module, "is_transposed")
            assert reasons[name].startswith(f"{type(module).__name__} is not called through")
        module.register_forward_hook(
            lambda _, *call, name=name: calls.append((name, *call)), with_kwargs=True
        )
    assert_near(run(model), run(twin), 1e-4)

    # The rest of a random model may drown its experts, so they are also compared alone.
    assert calls
    for name, args, kwargs, out in calls:
        assert_near(out, twin.get_submodule(name)(*args, **kwargs))
