"""A problem with random operands, and what float64 says that its outputs are."""

from dataclasses import replace

import torch
from in_place import in_place_case
from model.lane_model import Kernel
from model.mutation import mutate
from reference import random_case

from torch_fpx_backend._native import core


class WrongResult(AssertionError):
    pass


def weight_data(layer):
    """The fields of WeightData."""
    parts = getattr(layer, "parts", None) or (layer.codes, layer.scales, None, None)
    return dict(zip(("codes", "scales", "block scales", "shifts"), parts, strict=True))


class LinearCase:
    """`rows` has one N for each segment. Every other segment has a bias, from the first on.

    The format may be a kind of weight that is read in place, after "in place ".
    """

    def __init__(self, format, dtype, tokens, rows, depth, epilogue="identity"):
        self.tokens = tokens
        self.operands = 2 if epilogue == "swiglu" else 1
        shapes = [(n, i % 2 == 0) for i, n in enumerate(rows)]
        self.description = (format, dtype, depth, shapes, epilogue)
        element = getattr(torch, dtype)
        if format.startswith("in place "):
            kind = format.removeprefix("in place ")
            self.segments = [in_place_case(kind, *rows, depth, element, "cpu")]
            self.problem = self.segments[0].layer.problem(element)
        else:
            self.segments = [random_case(format, n, depth, element, "cpu", b) for n, b in shapes]
            self.problem = core.Problem(*self.description)
        # NaN between the rows shows a kernel that reads past K and counts on zero weights there.
        stride = depth + (8 if depth % 8 == 0 else 2)
        self.x = torch.full((tokens, stride), torch.nan, dtype=element)[:, :depth]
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
            fields |= {f"{name} {i}": part for name, part in weight_data(segment.layer).items()}
            fields[f"bias {i}"] = segment.layer.bias
            fields[f"out {i}"] = None if i % self.operands else outputs[i // self.operands]
        return fields

    def emit(self, kind, target, config=None):
        """By default with the config that a user would get."""
        choose = {"small_m": core.choose_config, "tiled": core.choose_tiled_config}[kind]
        emit = {"small_m": core.emit_small_m, "tiled": core.emit_tiled}[kind]
        target = core.Target(target)
        return emit(self.problem, config or choose(self.problem, target, self.tokens), target)

    def verify(self, model, source, mutation=None):
        """Runs a generated kernel and checks its outputs. Returns its bank conflicts."""
        kernel = Kernel.generated(source)
        if mutation:
            kernel = replace(kernel, text=mutate(kernel.text, *mutation))
        outputs, conflicts = self.run(model, kernel, source.grid(self.tokens))
        self.check(outputs)
        return conflicts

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
            if wrong.any():
                raise WrongResult(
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
