"""Puts linears that multiply the same activations into one launch."""

from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node, map_arg

from ..._native import core
from .launch import Launch
from .nodes import Order, is_cheap_and_pure


class SharedInputs:
    def __init__(self, graph: Graph, order: Order) -> None:
        self._order = order
        # Models compute one input many times, as with SiLU of the time embedding in each block.
        self._first_equal: dict[Node, Node] = {}
        # The nodes that can be computed at any point of their region.
        self._movable = {*graph.find_nodes(op="placeholder")}
        seen: dict[Any, Node] = {}
        for node in graph.nodes:
            self._first_equal[node] = node
            is_pure = is_cheap_and_pure(node)
            if is_pure:
                arguments = map_arg((node.args, node.kwargs), self._first_equal.__getitem__)
                # repr tells 1 from 1.0, and names nodes.
                key = (order.region[node], node.target, repr(arguments))
                self._first_equal[node] = seen.setdefault(key, node)
            if (is_pure or node.op == "get_attr") and self._movable >= {*node.all_input_nodes}:
                self._movable.add(node)

    def identity(self, launch: Launch) -> tuple[Any, ...]:
        """Equal for launches that can be given one input."""
        return self._first_equal[launch.x], *self.stretch(launch)

    def stretch(self, launch: Launch) -> tuple[Any, ...]:
        """Equal for launches on one stream, with no write to memory between them."""
        linear = launch.linears[0]
        return self._order.region[linear], linear.meta.get("custom", {}).get("stream")

    def are_equal(self, first: Node, second: Node) -> bool:
        return self._first_equal[first] is self._first_equal[second]

    def can_share(self, first: Launch, second: Launch) -> bool:
        is_alike = (self.identity(first), first.format) == (self.identity(second), second.format)
        return is_alike and self._can_move(first) and self._can_move(second)

    def _can_move(self, launch: Launch) -> bool:
        """A bias that is computed might depend on another result of the same launch."""
        tensors = (node for weight in launch.weights for node in weight.tensors if node)
        region = self._order.region[launch.linears[0]]
        return all(self.is_movable(node, region) for node in tensors)

    def is_movable(self, node: Node, region: int) -> bool:
        return node in self._movable or self._order.region[node] < region

    def group(self, launches: list[Launch]) -> list[Launch]:
        grouped = []
        leaders: dict[Any, list[Launch]] = defaultdict(list)
        for launch in launches:
            if launch.has_operands or not self._can_move(launch):
                grouped.append(launch)
                continue
            alike = leaders[self.identity(launch), launch.format, launch.epilogue]
            if alike and len(alike[-1].weights) + len(launch.weights) <= core.MAX_SEGMENTS:
                alike[-1].weights += launch.weights
                alike[-1].results += launch.results
            else:
                alike.append(launch)
                grouped.append(launch)
        for launch in grouped:
            _sort_results(launch)
        return grouped


def _sort_results(launch: Launch) -> None:
    """So that its kernel does not depend on the order in which Inductor has left the linears."""
    count = len(launch.weights) // len(launch.results)
    operands = [launch.weights[i : i + count] for i in range(0, len(launch.weights), count)]
    pairs = sorted(
        zip(operands, launch.results, strict=True),
        key=lambda pair: [(-weight.size_n, weight.tensors[2] is None) for weight in pair[0]],
    )
    launch.weights = [weight for weights, _ in pairs for weight in weights]
    launch.results = [result for _, result in pairs]
