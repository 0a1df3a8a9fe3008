"""Lets one vendor GEMM serve all weights that share an input, by giving them one output."""

import operator
from collections.abc import Iterator

from torch.fx import Node

from ... import _torch_private
from ..._native import core
from ..graphs import is_own_linear
from .launch import Launch
from .nodes import RESHAPES, aten, is_view


def concatenate(launch: Launch) -> None:
    """Each result then is a slice of columns, so its readers must take any strides."""
    sizes = [weight.size_n for weight in launch.weights]
    if len(launch.results) == 1 or launch.epilogue != "identity":
        return
    if any(size % core.TILE_N for size in sizes) or sum(sizes) > core.MAX_DENSE_ROWS:
        return
    readers = [reader for result in launch.results for reader in _readers(result.node)]
    if not all(map(_takes_any_strides, readers)):
        return
    launch.concatenates = True
    for reader in readers:
        if reader.target in RESHAPES:
            reader.target = aten.reshape.default


def _readers(node: Node) -> Iterator[Node]:
    """Of the node, and of its views."""
    for user in node.users:
        yield user
        if is_view(user):
            yield from _readers(user)


def _takes_any_strides(node: Node) -> bool:
    """For an output of the graph or another library's op, Inductor would make a copy."""
    if node.target is operator.getitem or is_own_linear(node):
        return True
    name = _torch_private.schema_name(node.target) or ""
    reads_layout = any(word in name for word in ("stride", "storage", "resize", "::set"))
    return name.startswith(("aten::", "prims::")) and not reads_layout
