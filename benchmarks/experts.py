"""Times Qwen3-30B-A3B's mixture of experts: quantized, beside transformers' compiled bfloat16.

The weights are random and nothing is downloaded. `block` is the router and the experts, and
`experts` is those alone. Each figure is from a GPU graph over several layers and inputs, so that no
weight is still in a cache.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from torch_fpx_backend import quantize_
from torch_fpx_backend._cli import timing

WIDTH = 2048
DENSE = ("grouped_mm", "batched_mm")
MOST_BATCHED_TOKENS = 16  # it copies an expert for each token and slot
LAYERS = 4
INPUTS = 6


def build(variant: str) -> Any:
    config = Qwen3MoeConfig(
        hidden_size=WIDTH,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        experts_implementation=variant if variant in DENSE else DENSE[0],
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16().requires_grad_(False)
    for weight in block.parameters():
        nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    if variant not in DENSE:
        quantize_(block, variant, include=("experts",))
    return block


def draw_tokens(tokens: int, skew: float) -> Tensor:
    """What the tokens have in common favours some experts, as a real prompt does."""
    x = torch.randn(1, tokens, WIDTH, device="cuda") + skew * torch.randn(WIDTH, device="cuda")
    return x.bfloat16()


@torch.no_grad()
def prepare(variant: str, tokens: int, skew: float) -> dict[str, list[Callable[[], object]]]:
    """The compiled calls of each scope."""
    torch.compiler.reset()
    block = build(variant)
    layers = [block, *(copy.deepcopy(block) for _ in range(LAYERS - 1))]
    backend = "inductor" if variant in DENSE else "fpx"
    run = torch.compile(
        lambda f, *inputs: f(*inputs), backend=backend, fullgraph=True, dynamic=False
    )
    calls: dict[str, list[Callable[[], object]]] = {"block": [], "experts": []}
    for x in (draw_tokens(tokens, skew) for _ in range(INPUTS)):
        _, weights, index = block.gate(x)
        calls["block"] += [partial(run, layer, x) for layer in layers]
        calls["experts"] += [partial(run, layer.experts, x[0], index, weights) for layer in layers]
    for scope in calls.values():
        scope[0]()
    return calls


@torch.no_grad()
def measure(variant: str, tokens: int, skew: float) -> dict[str, float]:
    calls = prepare(variant, tokens, skew)
    return {scope: timing.time_in_graph(its) for scope, its in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", nargs="+", default=["fp6_e2m3"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 2048])
    parser.add_argument("--skew", type=float, default=0.5, help="0 routes uniformly")
    options = parser.parse_args()
    print(f"On {torch.cuda.get_device_name()}, in µs, and against the faster dense variant.\n")
    print("| tokens | variant | block | speed-up | experts | speed-up |\n" + "|---" * 6 + "|")
    for tokens in options.tokens:
        dense = DENSE if tokens <= MOST_BATCHED_TOKENS else DENSE[:1]
        times = {each: measure(each, tokens, options.skew) for each in (*dense, *options.format)}
        for variant, own in times.items():
            cells = (
                f"{taken:.1f} | {min(times[each][scope] for each in dense) / taken:.2f}"
                for scope, taken in own.items()
            )
            print(f"| {tokens} | {variant} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
