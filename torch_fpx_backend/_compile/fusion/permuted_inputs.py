"""Takes the permutation out of a linear, which leaves an ordinary one for the other passes."""

from torch.fx import Graph

from ..._native import core
from ..._ops import permute_columns_op
from ..graphs import is_own_linear
from .nodes import aten, call


def split_off_permutations(graph: Graph) -> None:
    for node in [*filter(is_own_linear, graph.nodes)]:
        x, codes, scales, name, *others = node.args
        if not (format := core.find_format(name)).is_permuted:
            continue
        with graph.inserting_before(node):
            permuted = call(
                graph, permute_columns_op, x, call(graph, aten.select.int, codes, 0, -1)
            )
            tiles = call(graph, aten.slice.Tensor, codes, 0, 0, -1)
        node.args = (permuted, tiles, scales, format.in_order.name, *others)
