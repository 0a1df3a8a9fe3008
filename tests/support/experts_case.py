"""Experts with random operands and routing, and what float64 says that their outputs are."""

import torch
from support.linear_case import ACTIVATIONS, WrongResult, padded_rows
from support.reference import Case, random_case

from torch_fpx_backend._experts_op import experts_linear
from torch_fpx_backend._native import core
from torch_fpx_backend._ops import dtype_name

NO_EXPERT = [-1, -(2**40), 2**32, 2**32 + 1, 2**63 - 1]


def route(kind, tokens, slots, experts):
    """`mixed` leaves expert 1 empty, favours the first, and has some pairs with no expert."""
    if kind == "uniform":
        return torch.randint(experts, (tokens, slots))
    if kind in ("one expert", "none"):
        return torch.full((tokens, slots), experts - (kind == "one expert"))
    index = (torch.rand(tokens, slots).square() * (experts + 1)).long()
    invalid = torch.tensor(NO_EXPERT)[torch.randint(len(NO_EXPERT), index.shape)]
    return index.where(index != 1, invalid)


class ExpertsCase:
    """`rows` is the N of one expert, with both halves of a GLU."""

    def __init__(
        self,
        format,
        dtype,
        tokens,
        rows,
        depth,
        epilogue="identity",
        *,
        experts=5,
        slots=3,
        routing="mixed",
        shares_x=True,
        bias=True,
        weights=None,
        device="cpu",
    ):
        self.format, self.epilogue, self.rows, self.depth = format, epilogue, rows, depth
        self.experts, self.stride = experts, -(-rows // 16) * 16
        self.all = random_case(format, experts * self.stride, depth, dtype, device, bias=False)
        self.index = route(routing, tokens, slots, experts).to(device)
        x = padded_rows(tokens * (1 if shares_x else slots), depth, dtype).to(device)
        self.x = x if shares_x else x.unflatten(0, (tokens, slots))
        self.bias = torch.randn(experts, rows, device=device).to(dtype) if bias else None
        self.weights = weights and torch.randn(tokens, slots, device=device).to(weights)
        if weights:
            self.weights[~self.has_expert] = torch.nan

    @property
    def has_expert(self):
        return (self.index >= 0) & (self.index < self.experts)

    def arguments(self):
        layer = self.all.layer
        weight = (layer.codes, layer.scales, self.format, self.depth, self.rows)
        return self.x, self.index, *weight, self.bias, self.epilogue, self.weights

    def problem(self):
        dtype, has_bias = dtype_name(self.x.dtype), self.bias is not None
        fused = (has_bias, self.epilogue, self.weights is not None)
        return core.experts_problem(self.format, dtype, self.depth, self.rows, *fused)

    def run(self):
        return experts_linear(*self.arguments())

    def _products(self, rounds_weights):
        x = self.x if self.x.dim() == 3 else self.x[:, None].expand(*self.index.shape, -1)
        exact = x.new_zeros((*self.index.shape, self.rows), dtype=torch.float64)
        allowed = torch.zeros_like(exact)
        for expert in range(self.experts):
            own = Case(self.all.layer, self.all.weight[expert * self.stride :][: self.rows])
            bias = 0 if self.bias is None else self.bias[expert].double()
            pairs = self.index == expert
            exact[pairs] = own.expected(x[pairs]) + bias
            rounding = x.dtype if rounds_weights or self.all.rounds_table else None
            allowed[pairs] = own.sum_allowance(x[pairs], rounding) + 2.0**-20 * abs(bias)
        return exact, allowed

    def expected(self, rounds_weights=False, rounds_sums=False):
        """The outputs and their allowances. `rounds_sums` is for an epilogue that is not fused."""
        info = torch.finfo(self.x.dtype)

        def rounded(exact, allowed):
            return exact, allowed + info.eps / 2 * (exact.abs() + allowed + info.tiny)

        exact, allowed = self._products(rounds_weights)
        if self.epilogue != "identity":
            exact, allowed = rounded(exact, allowed) if rounds_sums else (exact, allowed)
            operands = 2 if "glu" in self.epilogue else 1
            (gate, *up), (allowed, *its) = exact.chunk(operands, -1), allowed.chunk(operands, -1)
            exact = ACTIVATIONS[self.epilogue](gate)
            allowed = 1.13 * allowed + 2.0**-21 * gate.abs()
            if up:
                exact, allowed = rounded(exact, allowed) if rounds_sums else (exact, allowed)
                allowed = allowed * (up[0].abs() + its[0]) + exact.abs() * its[0]
                exact = exact * up[0]
        exact, allowed = rounded(exact, allowed)
        allowed = allowed * self.has_expert[..., None]
        if self.weights is None:
            return exact, allowed
        weights = self.weights.double().where(self.has_expert, 0)[..., None]
        allowed = (allowed + 2.0**-21 * exact.abs()) * weights.abs()
        return rounded((exact * weights).sum(1), allowed.sum(1))

    @torch.no_grad()
    def check(self, out, **roundings):
        expected, allowed = self.expected(**roundings)
        assert (out.shape, out.dtype) == (expected.shape, self.x.dtype)
        wrong = ~((out.double() - expected).abs() <= allowed)
        if wrong.any():
            raise WrongResult(
                f"{wrong.sum()} of {wrong.numel()} are wrong, first at "
                f"{wrong.nonzero()[0].tolist()}: {out[wrong][0]} for {expected[wrong][0]}"
            )
