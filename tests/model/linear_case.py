"""A problem with random operands, and what float64 says that its outputs are."""

import torch
from reference import random_case

from torch_fpx_backend._native import core


class LinearCase:
    """`rows` has one N for each segment. Every other segment has a bias, from the first on."""

    def __init__(self, format, dtype, tokens, rows, depth, epilogue="identity"):
        self.tokens = tokens
        self.operands = 2 if epilogue == "swiglu" else 1
        shapes = [(n, i % 2 == 0) for i, n in enumerate(rows)]
        self.problem = core.Problem(format, dtype, depth, shapes, epilogue)
        element = getattr(torch, dtype)
        self.segments = [random_case(format, n, depth, element, "cpu", bias) for n, bias in shapes]
        # NaN between the rows shows a kernel that reads past K and counts on zero weights there.
        self.x = torch.full((tokens, depth + 8), torch.nan, dtype=element)[:, :depth]
        self.x.normal_()

    def poisoned_outputs(self):
        return [
            self.x.new_full((self.tokens, len(segment.weight)), torch.nan)
            for segment in self.segments[:: self.operands]
        ]

    def arguments(self, outputs):
        """The fields of LinearArguments."""
        fields = {"x": self.x, "x_stride": self.x.stride(0), "tokens": self.tokens}
        for i, segment in enumerate(self.segments):
            fields[f"codes {i}"] = segment.layer.codes
            fields[f"scales {i}"] = segment.layer.scales
            fields[f"bias {i}"] = segment.layer.bias
            fields[f"out {i}"] = None if i % self.operands else outputs[i // self.operands]
        return fields

    def run(self, model, kernel, grid):
        """Returns the outputs and the bank conflicts."""
        outputs = self.poisoned_outputs()
        writable = [f"out {i}" for i in range(len(self.segments))]
        return outputs, model.launch(kernel, grid, self.arguments(outputs), writable)

    @torch.no_grad()
    def check(self, outputs):
        for i, out in enumerate(outputs):
            if self.operands == 1:
                segment = self.segments[i]
                expected, allowed = segment.expected(self.x), segment.allowance(self.x, True)
            else:
                expected, allowed = self._swiglu(*self.segments[2 * i : 2 * i + 2])
            wrong = ~((out.double() - expected).abs() <= allowed)
            assert not wrong.any(), (
                f"{wrong.sum()} of {wrong.numel()} are wrong in output {i}, first at "
                f"{wrong.nonzero()[0].tolist()}: {out[wrong][0]} for {expected[wrong][0]}"
            )

    def _swiglu(self, gate, up):
        """Both sums stay in float32, so only the product is rounded to the dtype."""
        x = self.x.float()
        activated, factor = torch.nn.functional.silu(gate.expected(x)), up.expected(x)
        expected = activated * factor
        steepest_silu = 1.1
        allowed = steepest_silu * gate.allowance(x, True) * factor.abs()
        allowed += activated.abs() * up.allowance(x, True)
        info = torch.finfo(self.x.dtype)
        return expected, allowed + info.eps / 2 * (expected.abs() + info.tiny)
