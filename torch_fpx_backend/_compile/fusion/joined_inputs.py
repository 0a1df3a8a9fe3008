"""Spares the copy that joins a linear's input from parts, as in Flux's single blocks."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .launch import Join, Launch, Result
from .nodes import Order, aten, is_contiguous, only_user, row_source, value

# Of columns, so that each part starts at a multiple of 16 bytes.
_ALIGNMENT = 8


class JoinedInput(NamedTuple):
    whole: Node
    parts: list[Node]
    widths: list[int]


def joined_input(launch: Launch, order: Order) -> JoinedInput | None:
    """If the launch reads a concatenation along K, whose parts have its dtype."""
    node = row_source(launch.x)
    if node.target is not aten.cat.default or order.region[node] != order.region[launch.linears[0]]:
        return None
    parts: Any = node.args[0]
    whole, examples = value(node), [*map(value, parts)]
    if any((each.dtype, each.dim()) != (whole.dtype, whole.dim()) for each in examples):
        return None
    widths = [each.shape[-1] for each in examples]
    if (
        not all(isinstance(width, int) and width for width in widths)
        or sum(widths) != launch.size_k
    ):
        return None
    return JoinedInput(node, [*parts], widths) if len(parts) > 1 else None


def write_in_place(launches: list[Launch], order: Order) -> None:
    """An activation that is one of the parts is written straight into the whole."""
    # The other parts are then scattered into it, which in this mode would be a sort.
    if torch.are_deterministic_algorithms_enabled():
        return
    producers = {
        launch.results[0].past_copies().node: launch
        for launch in launches
        if launch.epilogue != "identity" and len(launch.results) == 1 and not launch.has_operands
    }
    for reader in launches:
        if len(reader.parts) > 1 or (joined := joined_input(reader, order)) is None:
            continue
        whole, parts, widths = joined
        if any(width % _ALIGNMENT for width in widths) or not is_contiguous(value(whole)):
            continue
        own = [part for part in parts if _is_only_for(whole, part, producers.get(part), order)]
        if own and not any(producers[part].join for part in own):
            index = parts.index(max(own, key=lambda part: value(part).shape[-1]))
            producer = producers[parts[index]]
            producer.join = Join(parts[:index], parts[index + 1 :])
            producer.results = [Result(whole)]


def _is_only_for(whole: Node, part: Node, producer: Launch | None, order: Order) -> bool:
    if producer is None or order.region[producer.linears[0]] != order.region[whole]:
        return False
    parts: Any = whole.args[0]
    is_as_narrow = value(part).dtype == value(producer.x).dtype
    return is_as_narrow and only_user(part) is whole and parts.count(part) == 1
