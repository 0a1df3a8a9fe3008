"""Fuses GELU and SiLU, alone or as a gated unit: act(first) * second."""

import operator

from torch.fx import Node

from ..._native import core
from .launch import Launch, Result, Weight
from .nodes import Order, aten, have_one_shape, is_contiguous, only_user, value
from .recognize_activation import recognize_activation
from .shared_inputs import SharedInputs

_GATED = {plain: name for name, (plain, operands) in core.EPILOGUES.items() if operands == 2}
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def fuse_activations(launches: list[Launch], order: Order, inputs: SharedInputs) -> list[Launch]:
    """Returns the launches that are left, because the second weight of a unit joins the first."""
    by_result = {launch.results[0].past_copies().node: launch for launch in launches}
    joined = set()
    for launch in launches:
        result = launch.results[0].past_copies()
        if launch in joined or _fuse_halves(launch, result, order):
            continue
        if (found := _activate(launch, result)) is None:
            continue
        name, activated = found
        product, factor = _multiply(activated) or (None, None)
        partner = by_result.get(factor) if factor else None
        if product and partner and _can_pair(launch, partner, inputs):
            if _advance(launch, _GATED[name], product, order):
                launch.weights += partner.weights
                joined.add(partner)
        else:
            _advance(launch, name, activated, order)
    return [launch for launch in launches if launch not in joined]


def _activate(launch: Launch, result: Result) -> tuple[str, Result] | None:
    found = recognize_activation(result.node, value(launch.x).dtype)
    return found and (found[0], result.at(found[1]))


def _multiply(result: Result) -> tuple[Result, Node] | None:
    """The product that is the only use of both its factors, and the other factor."""
    result = result.past_copies()
    product = only_user(result.node)
    if product is None or product.target is not aten.mul.Tensor:
        return None
    others = [node for node in product.all_input_nodes if node is not result.node]
    if len(others) != 1 or only_user(others[0]) is not product:
        return None
    is_elementwise = have_one_shape(value(others[0]), value(result.node))
    return (result.at(product), others[0]) if is_elementwise else None


def _can_pair(first: Launch, second: Launch, inputs: SharedInputs) -> bool:
    return second.epilogue == "identity" and inputs.can_share(first, second)


def _advance(launch: Launch, epilogue: str, result: Result, order: Order) -> bool:
    if order.region[result.node] != order.region[launch.linears[0]]:
        return False
    if not is_contiguous(value(result.node)):
        return False
    launch.epilogue, launch.results = epilogue, [result]
    return True


def _fuse_halves(launch: Launch, result: Result, order: Order) -> bool:
    linear, _, size_n, terms = launch.weights[0]
    half = size_n // 2
    # A slice of the codes is a whole number of tiles.
    if size_n % (2 * core.TILE_N) or (halves := _halves(result.node, half)) is None:
        return False
    for first, second in ((0, 1), (1, 0)):
        found = _activate(launch, result.at(halves[first]).past_copies())
        multiplied = found and _multiply(found[1])
        if not (found and multiplied):
            continue
        product, factor = multiplied
        is_unit = factor is result.at(halves[second]).past_copies().node
        if is_unit and _advance(launch, _GATED[found[0]], product, order):
            launch.weights = [
                Weight(linear, index * half, half, terms) for index in (first, second)
            ]
            return True
    return False


def _halves(whole: Node, half: int) -> tuple[Node, Node] | None:
    """The lower and the upper columns, if nothing else reads `whole`."""
    split = only_user(whole)
    parts = [*(split.users if split and split.target in _SPLITS else whole.users)]
    by_start = {_first_column(part, half): part for part in parts}
    return (by_start[0], by_start[half]) if len(parts) == 2 and {*by_start} == {0, half} else None


def _first_column(part: Node, half: int) -> int | None:
    """Where a part starts, if it is a run of `half` columns."""
    if part.target not in (operator.getitem, aten.slice.Tensor):
        return None
    width = value(part).shape[-1]
    if not isinstance(width, int) or width != half:
        return None
    if part.target is operator.getitem:
        return half if part.args[1] else 0
    # The width has changed, so the slice is of the last dimension.
    given = dict(enumerate(part.args))
    start, step = given.get(2), given.get(4, 1)
    if part.kwargs or step != 1 or not isinstance(start, int | None):
        return None
    return slice(start, None).indices(2 * half)[0]
