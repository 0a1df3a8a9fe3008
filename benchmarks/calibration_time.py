"""Times calibration on a GPU for a few blocks of Llama 3 8B's sizes, and extrapolates to all 32.

The weights are random. Rounding grows with the blocks, the moments with the blocks and the tokens,
and the model's passes with both and with the number of stages.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import torch_fpx_backend as fpx

BLOCKS, PASSAGES, TOKENS = 32, 128, 2048
STAGES = 17  # The moments take 1.02 GB a block, and have an eighth of 16 GB.
SIZES: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 1024,  # The head is extrapolated too.
}


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="q4_k")
    parser.add_argument("--bits", type=float, help="in place of the format")
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--passages", type=int, default=PASSAGES)
    arguments = parser.parse_args()
    with torch.device("cuda"):
        config = LlamaConfig(**SIZES, num_hidden_layers=arguments.blocks, use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).model
        batches = [*torch.randint(config.vocab_size, (arguments.passages, 1, TOKENS))]
    model(batches[0])
    one_pass = seconds(lambda: [model(each).last_hidden_state.shape for each in batches])

    options = {"bits": arguments.bits} if arguments.bits else {"format": arguments.format}
    total = seconds(lambda: print(fpx.quantize_(model, calibration=batches, **options)))
    print(
        f"{arguments.blocks} blocks take {total:.1f} s, and a pass of the batches {one_pass:.2f} s"
    )
    # This also multiplies what happens only once. The head has the weights of 2.4 blocks.
    scale = BLOCKS / arguments.blocks * PASSAGES / arguments.passages
    minutes = (total * (1 + 2.4 / BLOCKS) + one_pass * STAGES / 2) * scale / 60
    print(f"{BLOCKS} blocks on {PASSAGES} passages of {TOKENS} tokens: {minutes:.1f} minutes")
    print(f"peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
