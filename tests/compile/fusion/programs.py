"""Writes small random programs, full of what the passes rewrite and of what only looks like it.

A program is `f(m, x, y, g, s, n, c)`. x and y are [B, T, WIDTH], g is [B, 1, WIDTH], s has WIDTH
scales, n is an int and c a float. In a step, {h} is the value so far and {v} any earlier one.
"""

import math
import random

import torch
from compile.fusion.layers import WIDTH, Layers
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torchao.quantization import Int8Tensor, PerRow

ACTIVATIONS = [
    "F.gelu({h})",
    "F.silu({h})",
    "F.gelu({h}, approximate='tanh')",
    "{h} * torch.sigmoid({h})",
    "{h} / (1 + torch.exp(-{h}))",
    "0.5 * {h} * (1 + torch.erf({h} / math.sqrt(2)))",
    "0.5 * {h} * (1 + torch.tanh({h} * 0.7978845608 * (1 + 0.044715 * {h} * {h})))",
]
LOOKALIKES = [
    "{h} * torch.sigmoid(1.702 * {h})",
    "{h} * torch.sigmoid({h} * c)",
    "{h} * torch.sigmoid({v})",
    "{h} * (torch.sigmoid({h}) + torch.exp(-((30 * {h} - 20) ** 2)))",
    "{h} / torch.add(1, torch.exp(-{h}), alpha=2)",
    "0.5 * {h} * (1 - torch.erf({h} / math.sqrt(2)))",
    "0.5 * {h} * (1 + torch.tanh(0.7978845608 * ({h} + 0.44715 * {h} ** 3)))",
]
PRODUCTS = ["{h} * g", "g[0, 0] * {h}", "{h} * {v}", "{h} * m.b(x)", "{h} * s"]
PRODUCTS += ["{h} * n", "c * {h}", "{h} * x.shape[0]", "{h} * y[0]", "{h} * y[..., :1]"]
PRODUCTS += ["{h} * s[0]", "{h} * (g > 0)", "({h} * g.double()).to(x.dtype)", "{h} / n"]
PRODUCTS += ["({h} * g.detach().round().half()).to(x.dtype)", "{h} * (m.int8[0] // 16)"]
PRODUCTS += ["torch.mul(other={h}, input=g)", "{h}.clone().mul_(g)", "{h} * g.expand_as(x)"]
SUMS = ["{h} + {v}", "{v} + {h}", "{h} + y", "{h} + g", "{h} + n", "{v} - {h}", "{h} + {h}"]
SUMS += ["torch.add({v}, {h}, alpha=n)", "torch.add({h}, {v}, alpha=2)", "g.expand_as(x) + {h}"]
SUMS += ["y.transpose(0, 1).contiguous().transpose(0, 1) + {h}", "torch.addcmul({v}, {h}, g)"]
SUMS += ["(y.double() + {h}).to(x.dtype)", "{h} + m.int8[0] // 16", "{h}.clone().add_({v})"]
SUMS += ["{h} + torch.cat([y, x], -1)[..., 8 : 8 + WIDTH]", "torch.add(input=y, other={h})"]
VIEWS = ["{h}.flatten(0, 1).view(x.shape)", "{h}.clone()", "{h} / 1.0", "F.dropout({h}, 0.0)"]
VIEWS += ["{h}[None][0]", "{h}.flip(1)", "{h}.mT.reshape(x.shape)", "{h}.double().to(x.dtype)"]
VIEWS += ["{h}.transpose(0, 1).reshape(x.shape)"]
LINEARS = ["m.a({v})", "m.b({v})", "m.no_bias({v})", "m.other_format({v})", "m.a(x)", "m.b(x)"]
LINEARS += [
    "m.a({v}.flatten(0, 1)).view(x.shape)",
    "F.linear({v}, m.b.weight, s)",
    "F.linear(x, m.a.weight, {v}.sum((0, 1)) / 8)",
    "F.silu((u := m.wide({v}).chunk(2, -1))[1]) * u[0]",
    "F.gelu((u := m.wide({v}))[..., :WIDTH]) * u[..., WIDTH:]",
    "F.silu((u := m.wide({v}))[..., 8 : 8 + WIDTH]) * u[..., :WIDTH]",
    "checkpoint(m.a, {v}, use_reentrant=False)",
    "torch.cond(g.sum() > 0, lambda v: F.silu(m.a(v)), lambda v: m.a(v) + m.b(v), (x * {v},))",
    "F.linear(bias=s, input={v}, weight=m.a.weight)",
    "F.linear({v}, m.torchao, s)",
    "{v} @ m.torchao.dequantize().to(x.dtype).T",
]
LOW_RANK = ["m.a(x) + m.term(x)", "m.term(x, 4) * c + m.b(x)", "m.no_bias(x) + m.term(x) / n"]
LOW_RANK += [
    "m.a(u := {v}) + 0.5 * m.term(u, 20) + m.term(u, 5) * s[0]",
    "m.b(u := {v}) + (m.term(u, 3) + 2 * m.term(u)) * n",
    "(m.a(x).float() + (x.float() @ m.down.float().T * c) @ m.up[:WIDTH].float().T).to(x.dtype)",
    "F.silu((u := (m.wide(x) + m.term(x, 8, 2 * WIDTH)).chunk(2, -1))[1]) * u[0]",
    # These only look like it.
    "m.a(x) + m.term({v})",
    "m.a(x) - m.term(x)",
    "m.b(x) + m.term(x) * s",
    "m.a(x) + m.term(x.flip(1))",
    "m.b(x) + m.term(x)[:1]",
    "torch.add(m.a(x), m.term(x), alpha=n)",
    "m.a(x) + F.silu(x @ m.down.T) @ m.up[:WIDTH].T",
    "m.b(x) + (x @ m.down.T * s[:20]) @ m.up[:WIDTH].T",
    "m.a(x) + m.term(x) * m.b(x).mean()",
]
CODES = ["m.int8.to(x.dtype)", "m.fp8.type_as(x)", "m.fp8.T.to(x.dtype)", "m.int8.to(x.dtype).T"]
CODES += ["(m.int8.to(x.dtype) - 3)", "(m.int8.to(x.dtype) - m.int8[:, :1])"]
SCALINGS = ["{h} * s[:, None]", "s * {h}", "{h} / (s[:, None] + 2)", "{h} * s[0]", "{h} * c"]
SCALINGS += [
    "{h} / n",
    "{h} * s[:2].repeat_interleave(WIDTH // 2)",
    "({h}.unflatten(1, (2, -1)) * s[:, None, None]).flatten(1)",
    "torch.sub({h}, s[:, None], alpha=2)",
]
CAST_PRODUCTS = ["F.linear({v}, {h})", "F.linear({v}, {h}, m.a.bias)", "{v} @ {h}", "{v} @ {h}.T"]
CAST_PRODUCTS += ["torch.addmm(s, {v}.flatten(0, 1), {h}, alpha=n).view(x.shape)"]
CAST_PRODUCTS += [
    "torch.matmul(other={h}, input={v})",
    "torch.ops.aten.matmul(self={v}, other={h})",
    "F.linear({v}, {h}, bias=s)",
    "F.linear({v}, {h}) + {h}[0]",
    "checkpoint(F.linear, {v}, {h}, use_reentrant=False)",
]
WRITES = ["{v}.mul_(0.5)", "{v}[..., :3] = 1", "{v} += g", "x.neg_()", "F.relu({v}, True)"]
WRITES += ["s.mul_(0.5)", "s[3] = 2", "m.a.bias.add_(1)", "m.int8[2].zero_()", "F.elu(s, 1, True)"]
WRITES += [
    "F.batch_norm(y.flatten(0, 1), s, torch.ones_like(s), training=True)",
    "F.embedding(torch.arange(4), s.view(4, -1), max_norm=0.5)",
    "F.instance_norm(y.mT, s, torch.ones_like(s))",
    "torch.neg(m.a.bias * 0 - 1.5, out=s)",
    "torch._foreach_mul_([s, y], 0.75)",
]


class Writer:
    def __init__(self, seed, may_write):
        self.random, self.may_write = random.Random(seed), may_write
        self.lines, self.values = [], ["x", "y"]

    def step(self, forms, h=None):
        if self.may_write and self.random.random() < 0.12:
            self.lines.append(self.random.choice(WRITES).format(v=self.random.choice(self.values)))
        name = f"t{len(self.lines)}"
        form = self.random.choice(forms).format(h=h, v=self.random.choice(self.values))
        self.lines.append(f"{name} = {form}")
        return name

    def layer(self):
        if self.random.random() < 0.3:
            h = self.step(
                CAST_PRODUCTS, self.step(["{h} / 64"], self.step(SCALINGS, self.step(CODES)))
            )
        else:
            h = self.step(LOW_RANK if self.random.random() < 0.3 else LINEARS)
        for forms in (VIEWS, ACTIVATIONS + LOOKALIKES, VIEWS, PRODUCTS, SUMS):
            if self.random.random() < (0.25 if forms is VIEWS else 0.6):
                if self.random.random() < 0.1:
                    self.values.append(h)
                h = self.step(forms, h)
        self.values.append(h)


def random_program(seed, may_write, dtype):
    """Its text, and a model that runs it."""
    writer = Writer(seed, may_write)
    for _ in range(4):
        writer.layer()
    body = "\n    ".join([*writer.lines, f"return [{', '.join(writer.values[2:])}]"])
    text = f"def f(m, x, y, g, s, n, c):\n    {body}"
    names = {"torch": torch, "F": functional, "math": math, "checkpoint": checkpoint}
    exec(text, scope := {**names, "WIDTH": WIDTH})
    model = Layers(scope["f"], "cpu", dtype)
    model.register_buffer("int8", torch.randint(-30, 30, (WIDTH, WIDTH), dtype=torch.int8))
    model.fp8 = (16 * torch.randn(WIDTH, WIDTH)).to(torch.float8_e4m3fn)
    model.torchao = Int8Tensor.from_hp(torch.randn(WIDTH, WIDTH, dtype=dtype) / 8, PerRow())
    return text, model
