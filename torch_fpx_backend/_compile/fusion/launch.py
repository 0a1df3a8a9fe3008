"""What one call of fpx.fused_linear will compute. The passes grow these before any is emitted."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..graphs import is_own_linear
from .nodes import RESHAPES, keeps_rows, only_user, value
from .requantize import fallback, is_requantized


class Term(NamedTuple):
    """(x @ down @ up) times each of the factors, which are numbers or tensors of one number."""

    x: Node
    down: Node
    low: Node  # x @ down
    up: Node
    rank: int
    factors: tuple[Any, ...]


class Weight(NamedTuple):
    """Some or all rows of the weight of an fpx.linear."""

    linear: Node
    first_row: int
    size_n: int
    terms: tuple[Term, ...] = ()  # of the whole linear

    @property
    def tensors(self) -> tuple[Any, Any, Any]:
        """The codes, scales and bias of the whole weight."""
        _, codes, scales, _, _, bias = self.linear.args
        return codes, scales, bias


@dataclass(frozen=True)
class Result:
    """The last node that an output of a launch stands for."""

    node: Node
    reshape: Node | None = None  # the last one between the linear and the node

    def at(self, node: Node) -> "Result":
        return replace(self, node=node)

    def past_copies(self) -> "Result":
        """Follows views, dropout(0) and the like, while nothing else reads the value."""
        node, reshape = self.node, self.reshape
        while (user := only_user(node)) and keeps_rows(user, node):
            node, reshape = user, user if user.target in RESHAPES else reshape
        return Result(node, reshape)


class Join(NamedTuple):
    """The other parts of a concatenation that a launch writes its own part of."""

    before: list[Node]
    after: list[Node]

    @property
    def margins(self) -> list[int]:
        return [sum(value(part).shape[-1] for part in side) for side in self]


class Norm(NamedTuple):
    """A norm and the steps after it, as the ops take them."""

    words: str
    epsilon: float
    reads: list[Node]  # its source, and each step's operand
    result: Node


@dataclass(eq=False)
class Launch:
    x: Node
    format: str
    size_k: int
    weights: list[Weight]
    results: list[Result]
    epilogue: str = "identity"
    concatenates: bool = False  # its results are slices of one output
    gate: Node | None = None
    residual: Node | None = None
    activations: torch.dtype | None = None  # of 8 bits
    parts: list[Node] = field(default_factory=list)  # of x, if they are joined as it is rounded
    norm: Norm | None = None  # that computes x, whether or not it is fused
    rounding_norm: Norm | None = None  # that norm, if the op that rounds x computes it
    kernel_norm: Norm | None = None  # that norm, if the linear's own kernel computes it
    lows_from_codes: bool = False  # whether its adapters too read the rounded x
    join: Join | None = None
    why_not_8_bits: str | None = None
    rounds_for: "Launch | None" = None  # the only reader of its result, which takes it in 8 bits

    @property
    def linears(self) -> list[Node]:
        return [*dict.fromkeys(weight.linear for weight in self.weights)]

    @property
    def has_operands(self) -> bool:
        return self.gate is not None or self.residual is not None

    @property
    def has_low_rank(self) -> bool:
        return any(weight.terms for weight in self.weights)

    @property
    def terms(self) -> list[Term]:
        """The halves of a linear have the same ones, which count once."""
        return [
            term for terms in dict.fromkeys(each.terms for each in self.weights) for term in terms
        ]

    @property
    def fusions(self) -> tuple[str, ...]:
        """Besides the bias."""
        kind = "int8" if self.activations == torch.int8 else "fp8"
        applied = {
            "low rank": self.has_low_rank,
            self.epilogue: self.epilogue != "identity",
            "gate": self.gate is not None,
            "residual": self.residual is not None,
            "shared input": len(self.results) > 1,
            f"{kind} activations": self.activations is not None,
            "norm": bool(self.rounding_norm or self.kernel_norm),
            "joined input": len(self.parts) > 1,
            "joined output": self.join is not None,
            "requantized weight": is_requantized(self.format, self.activations),
            "rounded output": self.rounds_for is not None,
        }
        return tuple(name for name, is_applied in applied.items() if is_applied)


def find_launches(graph: Graph, activations: str | None) -> list[Launch]:
    """One for each linear that has a fused kernel, in the graph's order."""
    launches = []
    for node in filter(is_own_linear, graph.nodes):
        x, _, scales, format, size_k, _ = node.args
        size_n = value(scales).shape[0]
        if not (isinstance(size_n, int) and isinstance(size_k, int) and size_n and size_k):
            continue
        # After a vendor's GEMM, Inductor's own epilogue is the better one.
        if not fallback(activations, *map(value, node.args)):
            launches.append(Launch(x, format, size_k, [Weight(node, 0, size_n)], [Result(node)]))
    return launches
