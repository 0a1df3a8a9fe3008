"""Drops a concatenation that only joins the slices of a tensor again, as between Flux's blocks."""

from typing import Any

from torch.fx import Graph, Node

from .nodes import are_equal, aten, erase_replaced, have_one_shape, is_contiguous, is_view, value

_SLICE_DEFAULTS: Any = (None, 0, None, None, 1)


def rejoin_slices(graph: Graph) -> None:
    replaced = []
    for joined in graph.find_nodes(op="call_function", target=aten.cat.default):
        whole = _sliced(joined)
        # A copy must stay one where the caller could see that two tensors share their memory.
        if whole and not _is_given(whole) and not _is_returned(joined):
            joined.replace_all_uses_with(whole)
            replaced.append(joined)
    erase_replaced(graph, replaced)


def _sliced(joined: Node) -> Node | None:
    """The tensor whose slices it joins, all of them and in order."""
    parts: Any = joined.args[0]
    if any(part.target is not aten.slice.Tensor or part.kwargs for part in parts):
        return None
    whole, end = parts[0].args[0], 0
    rank = value(whole).dim()
    along: Any = joined.args[1] if len(joined.args) > 1 else joined.kwargs.get("dim", 0)
    for part in parts:
        source, dim, start, _, step = part.args + _SLICE_DEFAULTS[len(part.args) :]
        if source is not whole or (dim % rank, step) != (along % rank, 1):
            return None
        if not are_equal(0 if start is None else value(start), end):
            return None
        end += value(part).shape[dim]
    is_alike = have_one_shape(value(whole), value(joined))
    return whole if is_alike and all(map(is_contiguous, map(value, (whole, joined)))) else None


def _is_given(node: Node) -> bool:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node.op != "call_function"


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" or (is_view(user) and _is_returned(user)) for user in node.users)
