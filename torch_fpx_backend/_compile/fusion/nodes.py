"""Helpers for reading and writing ATen graphs. None of them adds a guard."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ... import _torch_private
from ..graphs import is_own_linear

aten = torch.ops.aten

CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.expand.default)
_COSTLY_AND_PURE = (
    aten.mm.default,
    aten.addmm.default,
    aten.cat.default,
    aten.mean.dim,
    aten.var_mean.correction,
)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)


def value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def are_equal(first: Any, second: Any) -> bool:
    """Whether two sizes are known to be equal."""
    return _torch_private.is_known(first == second)


def have_one_shape(first: object, second: object) -> bool:
    """False for an operand that is a number, symbolic or not."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return first.dim() == second.dim() and all(map(are_equal, first.shape, second.shape))


def is_contiguous(tensor: Tensor) -> bool:
    return bool(_torch_private.without_symbols(tensor).is_contiguous())


def has_even_rows(tensor: Tensor) -> bool:
    """Whether its rows are dense, apart and evenly spaced, so that a kernel reads it in place."""
    layout = _torch_private.without_symbols(tensor)
    *leading, (width, step) = zip(layout.shape, layout.stride(), strict=True)
    leading = [(size, stride) for size, stride in leading if size > 1]
    outer_strides = [stride for _, stride in leading[:-1]]
    is_even = outer_strides == [size * stride for size, stride in leading[1:]]
    return is_even and (step == 1 or width == 1) and all(stride >= width for _, stride in leading)


def serves_runs(operand: Tensor, result: Tensor) -> bool:
    """Whether each row of the operand serves one run of adjacent tokens."""
    if not 1 <= operand.dim() <= result.dim() or not are_equal(operand.shape[-1], result.shape[-1]):
        return False
    sizes = [1] * (result.dim() - operand.dim()) + [*operand.shape[:-1]]
    while sizes and are_equal(sizes[-1], 1):
        sizes.pop()
    return all(map(are_equal, sizes, result.shape))


def is_view(node: Node) -> bool:
    """Whether it may share the memory of its first argument."""
    if node.target is operator.getitem or node.target in RESHAPES:
        return True
    return isinstance(node.target, _torch_private.Op) and node.target.is_view


def is_cheap_and_pure(node: Node) -> bool:
    """A view, a cast or a pointwise op, whose result depends on its arguments alone."""
    if node.target is operator.getitem or node.target in (*CASTS, *RESHAPES, *_COPIES):
        return True
    op = node.target
    if not isinstance(op, _torch_private.Op) or op.namespace != "aten" or is_barrier(node):
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op.is_view or (torch.Tag.pointwise in op.tags and not is_random)


def is_barrier(node: Node) -> bool:
    """Whether the node may write to memory or order events, so that no linear may move past it."""
    if isinstance(node.target, _torch_private.Op):
        # Another library's op that returns nothing is there for what it does on the side.
        has_effects = node.target.namespace != "aten" and value(node) is None
        return has_effects or _torch_private.may_write(node.target, node.kwargs)
    return isinstance(node.target, _torch_private.HigherOrderOp)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def keeps_rows(user: Node, source: Node) -> bool:
    """Whether `user` has the same rows as `source`, in the same order."""
    before, after = value(source), value(user)
    if not user.args or user.args[0] is not source:
        return False
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return False
    if (before.dtype, before.device) != (after.dtype, after.device):
        return False
    if user.target in RESHAPES:
        return after.dim() > 0 and are_equal(before.shape[-1], after.shape[-1])
    is_copy = user.target in (*CASTS, *_COPIES) or (user.target in _SCALINGS and user.args[1] == 1)
    return bool(is_copy) and have_one_shape(before, after)


def row_source(node: Node) -> Node:
    """The first node that has its rows, before any views and copies."""
    while node.all_input_nodes and keeps_rows(node, node.all_input_nodes[0]):
        node = node.all_input_nodes[0]
    return node


def row_readers(node: Node) -> set[Node]:
    """The nodes that read its rows, past any views and copies."""
    found = (row_readers(user) if keeps_rows(user, node) else {user} for user in node.users)
    return set().union(*found)


def call(graph: Graph, op: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(op, args, kwargs)
    with _torch_private.fake_mode_of(graph):
        node.meta["val"] = op(*map_arg(args, value), **kwargs)
    return node


def items_of(node: Node) -> list[Node]:
    return [call(node.graph, operator.getitem, node, i) for i in range(len(value(node)))]


def iota(graph: Graph, count: int, device: torch.device, start: int = 0) -> Node:
    options = {"dtype": torch.int64, "device": device, "requires_grad": False}
    return call(graph, torch.ops.prims.iota.default, count, start=start, step=1, **options)


def leading_sizes(node: Node) -> list[int | Node]:
    return [
        size if isinstance(size, int) else call(node.graph, aten.sym_size.int, node, dim)
        for dim, size in enumerate(value(node).shape[:-1])
    ]


def with_rows_of(model: Node, node: Node) -> Node:
    shape = [*leading_sizes(model), int(value(node).shape[-1])]
    return call(node.graph, aten.reshape.default, node, shape)


def require_rows(op: Node) -> None:
    """Inductor can write an operand in rows as it computes it, where the op would copy it."""

    def wanted(node: Node) -> Tensor:
        tensor: Tensor = value(node)
        if tensor.dim() == 0 or has_even_rows(tensor):
            return tensor
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)

    with _torch_private.fake_mode_of(op.graph):
        _torch_private.require_strides(op, map_arg(op.args, wanted))


def erase_replaced(graph: Graph, replaced: Iterable[Node]) -> None:
    """Erases these nodes, and what only they needed."""
    doubtful = {*replaced}
    for node in reversed(graph.nodes):
        is_pure = is_own_linear(node) or node.target in _COSTLY_AND_PURE
        if node in doubtful and not node.users and (is_pure or is_cheap_and_pure(node)):
            doubtful.update(node.all_input_nodes)
            graph.erase_node(node)


class Order:
    """Where the graph's nodes stood before it was rewritten."""

    def __init__(self, graph: Graph) -> None:
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.region: dict[Node, int] = {}  # the number of barriers up to the node
        barriers = 0
        for node in graph.nodes:
            barriers += is_barrier(node)
            self.region[node] = barriers
