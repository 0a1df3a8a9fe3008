"""What the checkpoints in version_2 hold. `python -m frozen.samples_2` writes the missing ones."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from frozen.samples import FOLDER as VERSION_1
from frozen.samples import Weight, floats
from safetensors.torch import save_file
from torch import nn

import torch_fpx_backend as fpx

FOLDER = VERSION_1.with_name("version_2")


@dataclass
class Sample:
    build: Callable  # the unquantized model
    weights: dict  # by name: the format, the packed matrix's shape, and that matrix from the weight
    write: Callable

    def packed(self, name):
        return Weight(name, *self.weights[name][:2])

    def model(self):
        model = self.build()
        for name, tensor in model.named_parameters():
            tensor.data = floats(name, tensor.shape, tensor.dtype)
        for name, (format, _, _) in self.weights.items():
            owner, _, attribute = name.rpartition(".")
            layer, kinds = model.get_submodule(owner), ("experts", "embedding", "conv")
            if not hasattr(layer, "format"):
                fpx.quantize_(
                    model,
                    format,
                    lambda each, _, layer=layer: each is layer or isinstance(each, nn.Linear),
                    include=[f"{kind}={format}" for kind in kinds],
                )
            prefix = "" if attribute == "weight" else f"{attribute}_"
            for part, stored in self.packed(name).layer(torch.float32).named_parameters():
                getattr(layer, prefix + part).copy_(stored)
        return model


def _layers():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(19, 12),
            "head": nn.Linear(12, 19, False),
            "line": nn.Conv1d(11, 3, 3),
            "image": nn.Conv2d(12, 6, (3, 2), groups=2),
            "up": nn.ConvTranspose2d(2, 9, 2),
        }
    )
    model.head.weight = model.table.weight
    return model.half()


_LAYERS = {
    "table.weight": ("fp6_e2m3", (19, 12), lambda w: w),
    "line.weight": ("int8", (3, 33), lambda w: w.flatten(1)),
    "image.weight": ("nvfp4", (6, 36), lambda w: w.movedim(1, -1).flatten(1)),
    "up.weight": ("fp5_e2m2", (2, 36), lambda w: w.movedim(1, -1).flatten(1)),
}
_SIZES = {
    **{"vocab_size": 9, "hidden_size": 6, "intermediate_size": 5, "num_hidden_layers": 1},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4},
    **{"num_local_experts": 2, "num_experts_per_tok": 1},
}


def _gpt_oss():
    config = transformers.GptOssConfig(**_SIZES, tie_word_embeddings=True)
    return transformers.GptOssForCausalLM(config).bfloat16()


def _mixtral():
    return transformers.MixtralModel(transformers.MixtralConfig(**_SIZES)).layers[0].mlp


_EXPERTS = "model.layers.0.mlp.experts"
# The experts' matrices keep their first axis, since the packed one has padding between them.
SAMPLES = {
    "layers.safetensors": Sample(_layers, _LAYERS, fpx.save),
    "layers.pt": Sample(_layers, _LAYERS, torch.save),
    "state_dict.safetensors": Sample(
        _mixtral,
        {
            "experts.gate_up_proj": ("int4_g32_zp", (32, 6), lambda w: w),
            "experts.down_proj": ("int4_g32_zp", (32, 5), lambda w: w),
        },
        lambda model, path: save_file(model.state_dict(), path),
    ),
    "gpt_oss": Sample(
        _gpt_oss,
        {
            "model.embed_tokens.weight": ("fp6_e3m2", (9, 6), lambda w: w),
            f"{_EXPERTS}.gate_up_proj": ("mxfp4", (32, 6), lambda w: w.mT),
            f"{_EXPERTS}.down_proj": ("mxfp4", (32, 5), lambda w: w.mT),
        },
        lambda model, path: model.save_pretrained(path),
    ),
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, sample in SAMPLES.items():
        if not (FOLDER / name).exists():
            sample.write(sample.model(), FOLDER / name)
