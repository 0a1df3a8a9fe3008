"""A quantized weight in another library's layout, described without copying it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._formats.elements import BYTE_ELEMENTS, format_name


def example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


class Unsupported(Exception):
    """A quantized weight must be left as it is. The message says why."""


class NotAWeight(Unsupported):
    """What looked like a quantized weight is none, so leaving it is no slower path."""


@dataclass(frozen=True, eq=False)
class Part:
    """A tensor, real or fake, with the steps that lead to it. A graph can repeat them later."""

    value: Any
    origin: "Part | Node | None" = None
    method: str | None = None  # None for an attribute
    arguments: tuple[Any, ...] = ()
    named: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(node: Node) -> "Part":
        return Part(example(node), node)

    def attribute(self, name: str) -> "Part":
        return Part(getattr(self.value, name), self, None, (name,))

    def optional(self, name: str) -> "Part | None":
        return None if getattr(self.value, name, None) is None else self.attribute(name)

    def call(self, method: str, *arguments: Any, **named: Any) -> "Part":
        values = (each.value if isinstance(each, Part) else example(each) for each in arguments)
        value = getattr(self.value, method)(*values, **named)
        return Part(value, self, method, arguments, named)

    def detach(self) -> "Part":
        return self.call("detach") if self.value.requires_grad else self

    def to(self, dtype: torch.dtype) -> "Part":
        return self if self.value.dtype == dtype else self.call("to", dtype)

    def reshape(self, shape: tuple[int, ...]) -> "Part":
        return self if self.shape == shape else self.call("reshape", shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """In a graph, this fixes symbolic sizes to their present values."""
        return tuple(map(int, self.value.shape))

    def emit(self, graph: Graph) -> Node:
        if isinstance(self.origin, Node):
            return self.origin
        assert self.origin is not None
        operands = (self.origin, *self.arguments)
        arguments = tuple(each.emit(graph) if isinstance(each, Part) else each for each in operands)
        if self.method is None:
            node = graph.call_function(getattr, arguments)
        else:
            node = graph.call_method(self.method, arguments, self.named)
        node.meta["example_value"] = self.value
        return node


class ForeignSpec(NamedTuple):
    """How another library lays a weight out. docs/file-format.md describes the packings."""

    element: str
    packing: str
    size_n: int
    size_k: int
    block: tuple[int, int] = (1, 1)  # the extent along N and K that shares a block scale and a zero
    scale_type: str = "float"  # or "e4m3" or "e8m0", for block scales of one byte
    swizzled: bool = False
    zero_kind: str = "zero_point"  # or "offset"

    def text(self) -> str:
        """The ops' `format` argument, which only C++ parses. Dynamo can trace this method."""
        # int() makes a size that a trace holds as a symbol a constant.
        sizes = f"{int(self.size_n)} {int(self.block[0])}x{int(self.block[1])}"
        order = "swizzled" if self.swizzled else "plain"
        return f"{self.element} {self.packing} {sizes} {self.scale_type} {order} {self.zero_kind}"


@dataclass(frozen=True)
class ForeignWeight:
    spec: ForeignSpec
    codes: Part
    row_scales: Part | None = None
    block_scales: Part | None = None
    zeros: Part | None = None
    input_scales: Part | None = None  # they multiply x first

    @property
    def tensors(self) -> tuple[Any, ...]:
        parts = (self.codes, self.row_scales, self.block_scales, self.zeros)
        return tuple(part and part.value for part in parts)

    @property
    def format(self) -> str:
        """Its name, less what only tells how its scales are grouped."""
        return format_name(self.spec.element, self.spec.scale_type)


def byte_matrix(codes: Part, scales: list[Part], zero_points: Part | None = None) -> ForeignWeight:
    """(codes - zero_points) * scales. Each is a matrix whose sizes divide those of the codes."""
    size_n, size_k = codes.shape
    spec = ForeignSpec(BYTE_ELEMENTS[codes.value.dtype], "bytes", size_n, size_k)
    by_row = next((scale for scale in scales if scale.shape in ((1, 1), (size_n, 1))), None)
    by_block = [scale for scale in scales if scale is not by_row]
    weight = ForeignWeight(spec, codes, by_row and _as_float(by_row))
    grids = {part.shape for part in (*by_block, zero_points) if part}
    if len(by_block) > 1 or len(grids) > 1:
        raise Unsupported("its scales and zero points divide the weight in too many ways")
    if not grids:
        return weight
    ((n_blocks, k_blocks),) = grids
    if size_n % n_blocks or size_k % k_blocks:
        raise Unsupported("its scales do not divide the weight evenly")
    if zero_points and zero_points.value.dtype != torch.int8:
        zero_points = _as_float(zero_points)
    return replace(
        weight,
        spec=spec._replace(block=(size_n // n_blocks, size_k // k_blocks)),
        block_scales=_as_float(by_block[0]) if by_block else None,
        zeros=zero_points,
    )


def _as_float(part: Part) -> Part:
    return part if part.value.dtype in (torch.float16, torch.bfloat16) else part.to(torch.float32)


def inner_tensors(value: Any) -> list[Tensor]:
    """The tensors that hold a tensor's data: itself, unless it is a wrapper."""
    if not hasattr(value, "__tensor_flatten__"):
        return [value] if isinstance(value, Tensor) else []
    names, _ = value.__tensor_flatten__()
    return [inner for name in names for inner in inner_tensors(getattr(value, name))]


def is_byte_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in BYTE_ELEMENTS
