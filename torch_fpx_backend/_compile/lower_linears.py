"""Turns a product with a quantized weight into one fpx op, with the bias fused."""

from torch.fx import GraphModule, Node

from .._foreign.weight import Part, example
from .._ops import DTYPE_NAMES
from .._weight import FpxWeight
from .graphs import all_nodes, graph_modules, is_torch_linear, op_name, torch_name
from .products import as_product, lower_to_op

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_TRANSPOSES = ("T", "mT", "t")


def lower_linears(root: GraphModule) -> None:
    # A cast has the values from before a write.
    steps = _TRANSPOSES if any(map(_writes_to_weight, all_nodes(root))) else (*_CASTS, *_TRANSPOSES)
    for module in graph_modules(root):
        for node in [*module.graph.nodes]:
            _lower(node, steps)
        for node in [*module.graph.nodes]:
            if node.target is FpxWeight and not node.users:
                module.graph.erase_node(node)
        module.recompile()


def _writes_to_weight(node: Node) -> bool:
    name = op_name(node)
    is_in_place = name in ("imul", "itruediv") or (name.endswith("_") and not name.endswith("__"))
    return is_in_place and isinstance(example(node), FpxWeight)


def _lower(node: Node, known_steps: tuple[str, ...]) -> None:
    product = as_product(node)
    if product is None or product.obstacle or (product.bias and not is_torch_linear(node)):
        return
    *steps, source = _way_to_weight(product.weight, known_steps)
    packed, x = example(source), example(product.x)
    if not isinstance(packed, FpxWeight) or packed.form or isinstance(x, FpxWeight):
        return
    if sum(torch_name(step) in _TRANSPOSES for step in steps) % 2 != product.transposed:
        return
    is_made_here = source.target is FpxWeight
    attributes = map(Part.of(source).attribute, ("codes", "scales"))
    tensors = source.args[:2] if is_made_here else attributes
    weight = (*tensors, packed.format, packed.depth)
    lower_to_op(node, Part.of(product.x), product.bias, weight, "default")
    for step in steps:
        if not step.users:
            step.graph.erase_node(step)


def _way_to_weight(node: Node, steps: tuple[str, ...]) -> list[Node]:
    """Back through casts and transposes that nothing else reads, and so nothing writes to."""
    source, value = node.args[0] if node.args else None, example(node)
    is_step = torch_name(node) in steps and isinstance(source, Node)
    if is_step and len(node.users) == 1 and not isinstance(value, FpxWeight):
        assert isinstance(source, Node)
        if value.dtype in DTYPE_NAMES and value.device == example(source).device:
            return [node, *_way_to_weight(source, steps)]
    return [node]
