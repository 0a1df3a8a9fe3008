"""A problem with random operands, and what float64 says that its outputs are."""

import struct
from functools import partial

import torch
from support.in_place import in_place_case
from support.reference import random_case, rotated
from torch.nn.functional import gelu, silu

from torch_fpx_backend._native import core

ACTIVATIONS = {"gelu": gelu, "gelu_tanh": partial(gelu, approximate="tanh"), "silu": silu}
ACTIVATIONS |= {"geglu": gelu, "geglu_tanh": ACTIVATIONS["gelu_tanh"], "swiglu": silu}
# Between them, every way of decoding to bytes.
FP8_FORMATS = ["fp6_e3m2", "fp8_e4m3", "fp4_e2m1", "fp7_e4m2", "fp5_e1m3", "fp5_e4m0"]


def format_for(kind, format):
    """The format itself for fp8. The kernels for int8 take only requantized weights."""
    return "int8" if kind == "int8" else format


class WrongResult(AssertionError):
    pass


def weight_data(layer):
    """The fields of WeightData."""
    parts = getattr(layer, "parts", None) or (layer.codes, layer.scales, None, None)
    return dict(zip(("codes", "scales", "block scales", "shifts"), parts, strict=True))


def split_fields(fields):
    """Those of LinearArguments, as Gpu.launch takes them: the extras come last."""
    x, stride, tokens, *rest = fields
    return x, stride, tokens, [rest[i : i + 10] for i in range(10, len(rest), 10)], rest[:7]


def padded_rows(count, width, dtype):
    """NaN between the rows shows a kernel that reads past them and counts on zero weights there."""
    stride = width + (8 if width % 8 == 0 else 2)
    return torch.full((count, stride), torch.nan, dtype=dtype)[:, :width].normal_()


def every_finite_byte(tokens, depth, dtype):
    codes = torch.randint(256, (tokens, depth + 16), dtype=torch.uint8)
    codes[~codes.view(dtype).float().isfinite()] = 0
    codes[:, depth:] = 0x80 if dtype == torch.float8_e4m3fnuz else 0x7F
    return codes.view(dtype)[:, :depth]


def in_order(codes):
    """8-bit activations in float64, and in the usual order of k."""
    return codes.double().unflatten(1, (-1, 8, 2)).transpose(2, 3).flatten(1)


def unrounded(codes, scales):
    """The values of 8-bit activations, and the most that rounding may have changed them."""
    values, scales = in_order(codes), scales.double()[:, None]
    limits = torch.finfo(codes.dtype) if codes.is_floating_point() else torch.iinfo(codes.dtype)
    if (values.abs().amax(1) != limits.max).any():
        raise WrongResult("a token's largest magnitude must have the largest code")
    step = limits.eps * values.abs().clamp(min=limits.tiny) if codes.is_floating_point() else 1
    return values * scales, (step / 2 + 2.0**-21 * values.abs()) * scales


def as_rounded(values, allowed, dtype):
    """What is rounded to that dtype for these values, and how far off it may be by then."""
    if dtype != torch.int8:
        return values, allowed
    errors = (allowed + 2.0**-22 * values.abs()).unflatten(1, (-1, 16))
    return rotated(values), errors.mean(2).repeat_interleave(16, 1)


def float_bits(value):
    return int.from_bytes(struct.pack("<f", value), "little")


def normalized(x, words, operands, epsilon):
    """In float64, with a bound on the terms that each result is the sum of."""
    kind, *steps = words.split()
    values = x.cpu().double()
    if kind == "layer":
        values = values - values.mean(1, keepdim=True)
    values = values / (values.square().mean(1, keepdim=True) + epsilon).sqrt()
    sizes = values.abs() + 1
    for step, rows in zip(steps, operands, strict=True):
        operand = rows.cpu().double().repeat_interleave(len(x) // len(rows), 0)
        operand += step == "modulate"
        values = values + operand if step == "add" else values * operand
        sizes = sizes + operand.abs() if step == "add" else sizes * operand.abs()
    return values, sizes


class LinearCase:
    """`rows` has one N for each segment. Every other segment has a bias, from the first on.

    The format may be a kind of weight that is read in place, after "in place ". `input` names
    an 8-bit dtype, as does `rounding` for the output, and `gates` counts the rows of the gate.
    `ranks` has the rank of each segment's low-rank term, or 0. `norm` has the words of x's norm.
    """

    EPSILON = 0.125

    def __init__(
        self,
        format,
        dtype,
        tokens,
        rows,
        depth,
        epilogue="identity",
        input="",
        gates=0,
        residual=False,
        concatenates=False,
        rounding="",
        ranks=(),
        margins=(0, 0),
        norm="",
    ):
        self.tokens, self.epilogue, self.concatenates = tokens, epilogue, concatenates
        self.operands = 2 if "glu" in epilogue else 1
        shapes = [(n, i % 2 == 0) for i, n in enumerate(rows)]
        fused = (gates > 0, residual, concatenates, rounding, any(ranks), *margins, norm)
        self.margins, self.norm = margins, norm
        self.rounding = rounding and getattr(torch, rounding)
        self.description = (format, dtype, depth, shapes, epilogue, input, *fused)
        element = self.dtype = getattr(torch, dtype)
        if format.startswith("in place "):
            kind = format.removeprefix("in place ")
            self.segments = [in_place_case(kind, *rows, depth, element, "cpu")]
            self.problem = self.segments[0].layer.problem(element)
        else:
            self.segments = [random_case(format, n, depth, element, "cpu", b) for n, b in shapes]
            self.problem = core.Problem(*self.description)
        self.x, self.x_scales = padded_rows(tokens, depth, element), None
        if input:
            self.x = every_finite_byte(tokens, depth, getattr(torch, input))
            self.x_scales = (torch.rand(tokens) + 0.5) / 100
        if norm:
            self.x.add_(1).mul_(torch.arange(1, tokens + 1)[:, None])
        self.norm_operands = [padded_rows(1, depth, element) for _ in norm.split()[1:]]
        self.terms = [
            (padded_rows(tokens, rank, element), torch.randn(n, rank).to(element)) if rank else None
            for n, rank in zip(rows, ranks or [0] * len(rows), strict=True)
        ]
        self.gate = padded_rows(gates, rows[0], element) if gates else None
        self.residual = padded_rows(tokens, rows[0], element) if residual else None

    def values(self):
        """The activations in float64."""
        if self.norm:
            return normalized(self.x, self.norm, self.norm_operands, self.EPSILON)[0]
        if self.x_scales is None:
            return self.x.double()
        return in_order(self.x) * self.x_scales.double()[:, None]

    def poisoned_outputs(self):
        widths = [len(each.weight) + sum(self.margins) for each in self.segments[:: self.operands]]
        if self.rounding:
            codes = torch.full((self.tokens, *widths), 0x55, dtype=torch.uint8)
            return [codes.view(self.rounding), torch.full((self.tokens,), torch.nan)]
        widths = [sum(widths)] if self.concatenates else widths
        return [torch.full((self.tokens, n), torch.nan, dtype=self.dtype) for n in widths]

    def _apart(self, outputs):
        """One tensor for each product or GLU."""
        if any(self.margins):
            return [outputs[0].narrow(1, self.margins[0], len(self.segments[0].weight))]
        if not self.concatenates:
            return outputs
        return next(iter(outputs)).split([len(segment.weight) for segment in self.segments], 1)

    def arguments(self, outputs):
        """The fields of LinearArguments."""
        fields = {"x": self.x, "x_stride": self.x.stride(0), "tokens": self.tokens}
        fields["x_scales"] = self.x_scales
        for name, rows in (("residual", self.residual), ("gate", self.gate)):
            fields |= {name: rows, f"{name} stride": None if rows is None else rows.stride(0)}
        fields["run tokens"] = None if self.gate is None else self.tokens // len(self.gate)
        fields["earlier tokens"] = 0
        fields["epsilon"] = float_bits(self.EPSILON)
        fields |= zip(
            ("norm operand 0", "norm operand 1"), [*self.norm_operands, None, None], strict=False
        )
        outputs = self._apart(outputs)
        for i, segment in enumerate(self.segments):
            fields |= {f"{name} {i}": part for name, part in weight_data(segment.layer).items()}
            fields[f"bias {i}"] = segment.layer.bias
            fields[f"out {i}"] = None if i % self.operands else outputs[i // self.operands]
            low, up = self.terms[i] or (None, None)
            stride, rank = (0, 0) if low is None else (low.stride(0), low.shape[1])
            fields |= {f"low {i}": low, f"low stride {i}": stride, f"up {i}": up, f"rank {i}": rank}
        return fields

    def emit(self, kind, target, config=None):
        """By default with the config that a user would get."""
        choose = {"small_m": core.choose_small_m_config, "tiled": core.choose_tiled_config}[kind]
        emit = {"small_m": core.emit_small_m, "tiled": core.emit_tiled}[kind]
        target = core.Target(target)
        return emit(self.problem, config or choose(self.problem, target, self.tokens), target)

    @torch.no_grad()
    def check(
        self,
        outputs,
        rounds_weights=False,
        rounds_sums=False,
        short_sums=False,
        drift=0,
        rounds_x=False,
    ):
        """`rounds_sums` is for a vendor's GEMM, which writes the dtype before the epilogue.

        `rounds_x` is for 8-bit activations that were widened to the dtype. `drift` is what the
        hardware is known to add to each sum, or a list with that for each segment.
        """
        info = torch.finfo(self.dtype)
        rounding_error = 0
        drifts = drift if isinstance(drift, list) else [drift] * len(self.segments)
        if self.rounding:
            *outputs, rounding_error = unrounded(*outputs)
        for i, out in enumerate(self._apart(outputs)):
            indices = range(self.operands * i, self.operands * (i + 1))
            roundings = (rounds_weights, rounds_sums, short_sums, rounds_x)
            sums = [self._sum(each, *roundings) for each in indices]
            sums = [
                (exact + drifts[j], allowed)
                for j, (exact, allowed) in zip(indices, sums, strict=True)
            ]
            expected, allowed = self._with_extras(*self._activate(*sums))
            allowed += info.eps / 2 * (expected.abs() + info.tiny)
            expected, allowed = as_rounded(expected, allowed, self.rounding)
            wrong = ~((out.double() - expected).abs() <= allowed + rounding_error)
            if wrong.any():
                raise WrongResult(
                    f"{wrong.sum()} of {wrong.numel()} are wrong in output {i}, first at "
                    f"{wrong.nonzero()[0].tolist()}: {out[wrong][0]} for {expected[wrong][0]}"
                )

    def _sum(self, index, rounds_weights, rounds_sums, short_sums, rounds_x):
        segment = self.segments[index]
        x, info = self.values(), torch.finfo(self.dtype)
        expected = segment.expected(x)
        rounds_weights = rounds_weights or segment.rounds_table
        allowed = segment.sum_allowance(x, self.dtype if rounds_weights else None)
        magnitudes = x.abs() @ segment.weight.abs().T
        if short_sums:  # Hopper adds products of 8-bit floats with 14 bits
            allowed += 2.0**-11 * magnitudes
        if rounds_sums:
            # An unscaled GEMM rounds before the bias is added.
            unbiased = (x @ segment.weight.T).abs() if self.x_scales is not None else 0
            size = expected.abs().clamp(min=unbiased)
            allowed += info.eps / 2 * (size + allowed + info.tiny)
        if rounds_x or self.norm:
            allowed += info.eps / 2 * magnitudes
        if self.terms[index]:
            low, up = (each.double() for each in self.terms[index])
            allowed += 2.0**-20 * (low.abs() @ up.abs().T + expected.abs())
            expected = expected + low @ up.T
            if rounds_sums:  # The vendor's GEMM rounds the term, and then the sum, as eager does.
                allowed += (
                    info.eps / 2 * ((low @ up.T).abs() + expected.abs() + allowed + info.tiny)
                )
        return expected, allowed

    def _activate(self, first, second=None):
        if self.epilogue == "identity":
            return first
        steepest = 1.13
        expected = ACTIVATIONS[self.epilogue](first[0])
        allowed = steepest * first[1] + 2.0**-21 * first[0].abs()
        if second is None:
            return expected, allowed
        factor, its_allowance = second
        allowed = allowed * (factor.abs() + its_allowance) + expected.abs() * its_allowance
        return expected * factor, allowed

    def _with_extras(self, expected, allowed):
        if self.gate is not None:
            gate = self.gate.double().repeat_interleave(self.tokens // len(self.gate), 0)
            expected, allowed = expected * gate, (allowed + 2.0**-23 * expected.abs()) * gate.abs()
        if self.residual is not None:
            expected = expected + self.residual.double()
            allowed = allowed + 2.0**-23 * expected.abs()
        return expected, allowed
