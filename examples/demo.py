"""Quantizes a language model, and compares it with the original. Both run under torch.compile."""

import argparse
import inspect
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import torch_fpx_backend as fpx

FORMAT = "fp6_e2m3"
PROMPT = "Explain in two sentences why the sky is blue."
NEW_TOKENS = 48


@dataclass
class Reply:
    tokens: Tensor  # [NEW_TOKENS]
    log_probabilities: Tensor  # [NEW_TOKENS, vocabulary]
    tokens_a_second: float


class Generator:
    """Greedy decoding. The cache has a fixed size, so one graph serves every step."""

    def __init__(self, model: Any, prompt: Tensor, backend: str) -> None:
        self.model, self.prompt = model, prompt
        self.step = torch.compile(model, backend=backend)
        self.cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + NEW_TOKENS)
        # transformers has renamed the argument.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self.state = {"cache" if is_renamed else "past_key_values": self.cache}

    @torch.no_grad()
    def __call__(self, script: Tensor | None = None) -> Reply:
        """With a script, the model reads its tokens in place of the ones that it would choose."""
        self.cache.reset()
        logits = [self.model(self.prompt, **self.state).logits[0, -1]]
        seconds = []
        for index in range(NEW_TOKENS - 1):
            start = time.perf_counter()
            token = logits[-1].argmax() if script is None else script[index]
            inputs = self.prompt.new_full((1, 1), int(token))  # int() waits for the GPU
            logits.append(self.step(inputs, **self.state).logits[0, -1])
            seconds.append(time.perf_counter() - start)
        scores = torch.stack(logits).float().log_softmax(-1)
        # The median leaves out the step that compiles.
        return Reply(scores.argmax(-1), scores, 1 / statistics.median(seconds))


def load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        sys.exit(f"Cannot load {name}: there is no such folder")
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model, AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Cannot load {name}: {str(error).splitlines()[0]}\n"
            "Give another model on huggingface.co, or a folder: make demo ARGS=/path/to/model"
        )


def encode_prompt(tokenizer: Any) -> Any:
    text = PROMPT
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": PROMPT}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")


def show(label: str, model: nn.Module, reply: Reply, tokenizer: Any) -> None:
    megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    text = tokenizer.decode(reply.tokens).split(tokenizer.eos_token)[0]
    print(f"{label}: {megabytes:.0f} MB of parameters, {reply.tokens_a_second:.1f} tokens/s")
    print(f"  {text!r}", flush=True)


def build_for_amd(shapes: set[tuple[int, int]]) -> None:
    command = [sys.executable, "-m", "torch_fpx_backend", "compile", "--arch=gfx1100"]
    command += [f"--format={FORMAT}", *(f"--shape=1,{n},{k}" for n, k in sorted(shapes))]
    result = subprocess.run(command, capture_output=True, text=True)
    if "libhiprtc.so was not found" in result.stderr:
        print("  Skipped: there is no hipRTC.")
    elif result.returncode != 0:
        sys.exit(result.stderr)
    else:
        count = len(result.stdout.splitlines())
        print(f"  {count} kernels for {len(shapes)} shapes are in the cache; see `fpx cache list`.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument(
        "model", nargs="?", type=os.path.expanduser, default=default, help="a name or a folder"
    )
    name = parser.parse_args().model

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    model, tokenizer = load(name, dtype)
    model.to(device)
    prompt = encode_prompt(tokenizer).input_ids.to(device)
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"{name} in {dtype}, on {where}, with torch {torch.__version__}")
    print(f"Prompt: {PROMPT}\nThe first run compiles for some minutes.\n", flush=True)

    original = Generator(model, prompt, "inductor")()
    show("Original", model, original, tokenizer)

    report = fpx.quantize_(model, FORMAT)
    print(f"\n{report}\n", flush=True)
    if not report.layers:
        sys.exit(f"{name} has no nn.Linear that can be quantized. Try a model such as {default}.")
    generate = Generator(model, prompt, "fpx")
    quantized = generate()
    show(FORMAT, model, quantized, tokenizer)

    # Two replies part ways at their first difference, so the error is measured on one text.
    followed = generate(original.tokens)
    same = int((followed.tokens == original.tokens).sum())
    divergence = nn.functional.kl_div(
        followed.log_probabilities,
        original.log_probabilities,
        reduction="batchmean",
        log_target=True,
    )
    print(f"\nSpeed: {quantized.tokens_a_second / original.tokens_a_second:.2f}x the original's")
    print(f"Error: the same next token at {same} of {NEW_TOKENS} steps of the original's reply,")
    print(f"       and a mean KL divergence of {divergence:.4f} nats")

    print("\nBuilding the model's float16 kernels for gfx1100 (Radeon RX 7900)", flush=True)
    build_for_amd({(layer.shape[0], layer.shape[1]) for layer in report.layers})


if __name__ == "__main__":
    main()
