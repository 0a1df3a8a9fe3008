"""Fuses `residual + gate * result`, or either half of it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from .launch import Launch
from .nodes import (
    Order,
    aten,
    has_even_rows,
    have_one_shape,
    is_contiguous,
    only_user,
    serves_runs,
    value,
)


def fuse_residuals(launches: list[Launch], order: Order) -> None:
    taken: set[Node] = set()  # both operands of a sum may be results of launches

    def take(launch: Launch, op: Any, fits: Callable[[Tensor, Tensor], bool]) -> Node | None:
        result = launch.results[0].past_copies()
        user = only_user(result.node)
        if user is None or user.target is not op or user.kwargs or user in taken:
            return None
        others = [node for node in user.all_input_nodes if node is not result.node]
        if len(others) != 1 or order.region[user] != order.region[launch.linears[0]]:
            return None
        own, other = value(result.node), value(others[0])
        if not isinstance(other, Tensor) or (other.dtype, other.device) != (own.dtype, own.device):
            return None
        if not (fits(other, own) and has_even_rows(other) and is_contiguous(value(user))):
            return None
        taken.add(user)
        launch.results = [result.at(user)]
        return others[0]

    for launch in launches:
        launch.gate = take(launch, aten.mul.Tensor, serves_runs)
        launch.residual = take(launch, aten.add.Tensor, have_one_shape)
