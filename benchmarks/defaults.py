"""Times the default kernel beside all that max-autotune chooses from, on shapes never tuned on.

python benchmarks/defaults.py --formats fp6_e3m2 int4 --tokens 1 16 64 256
"""

import argparse
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean
from typing import NamedTuple

from torch_fpx_backend._cli.common import Shape
from torch_fpx_backend._native import core

# N and K. Fitting codegen/estimate.cpp to one of these would spoil the measure.
LAYERS = (
    (22016, 4096),  # Llama 2 7B
    (4096, 11008),
    (5120, 3072),  # Llama 3.2 3B
    (19456, 2560),  # Qwen3 4B
    (2560, 9728),
    (5120, 27648),  # Qwen2.5 32B
    (28672, 3584),  # Gemma 2 9B
    (3584, 14336),
    (18176, 4544),  # Falcon 7B
    (9728, 2432),  # Stable Diffusion 3.5 Large
)


class Case(NamedTuple):
    target: str
    format: str
    dtype: str
    shape: Shape

    def sources(self) -> list[core.KernelSource]:
        """The default is the first."""
        tokens, rows, depth = self.shape
        problem = core.Problem(self.format, self.dtype, depth, [(rows, False)])
        return core.emit_likely(problem, core.Target(self.target), tokens, autotune=True)


def build(case: Case) -> Case:
    for source in case.sources():
        core.build(source)
    return case


def slowdown(case: Case) -> float:
    """Of the default against the fastest."""
    from kernel_timer import KernelTimer

    timer = KernelTimer(case.format, case.dtype, case.shape)
    times = []
    for source in case.sources():
        properties = dict(source.properties)
        if properties["kernel"] == "dequantize":
            times.append((timer.time_vendor_gemm(), "vendor_gemm"))
        else:
            label = f"{properties['kernel']} {properties['config']}"
            times.append((timer.time_kernel(source), label))
    (usual_us, usual), (best_us, best) = times[0], min(times)
    shape = ",".join(map(str, case.shape))
    print(f"{case.format} {shape}: {usual_us:.1f} µs by {usual}; {best_us:.1f} by {best}")
    return usual_us / best_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["fp6_e3m2", "int4"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--dtype", default="float16")
    options = parser.parse_args()
    import torch

    from torch_fpx_backend._compile.kernel_choice import gpu_of

    target = gpu_of(torch.device("cuda")).target.name
    suites = {
        (format, tokens): [
            Case(target, format, options.dtype, Shape(tokens, *each)) for each in LAYERS
        ]
        for format, tokens in itertools.product(options.formats, options.tokens)
    }
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as workers:
        built = {name: workers.map(build, cases) for name, cases in suites.items()}
        results = {name: [slowdown(case) for case in cases] for name, cases in built.items()}
    for (format, tokens), slowdowns in results.items():
        mean, worst = geometric_mean(slowdowns) - 1, max(slowdowns) - 1
        print(f"{format} at M={tokens}: the default is {mean:.1%} slower, and {worst:.1%} at worst")


if __name__ == "__main__":
    main()
