"""Follows a product's operand back to the quantized tensor that it was made from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._foreign.torchao.tensors import is_torchao_tensor, read_for_linear, read_values
from .._foreign.weight import ForeignWeight, Part, Unsupported, example, is_byte_tensor
from .._ops import DTYPE_NAMES
from .graphs import has_shape_of, op_name, torch_name
from .scaled_bytes import ScaledBytes, spreading_of
from .writes import Writes, is_plain

_STEPS = {
    "cast": ("to", "_to_copy", "type", "type_as", "float", "half", "bfloat16", "double"),
    "copy": ("contiguous", "clone", "detach"),
    "permute": ("t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute"),
    "reshape": ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"),
    "multiply": ("mul", "multiply", "mul_", "imul"),
    "divide": ("truediv", "div", "divide", "true_divide", "div_", "itruediv"),
    "subtract": ("sub", "subtract", "sub_", "isub"),
    "dequantize": ("dequantize",),
    # Followed only so that explain can say why the product is left.
    "other": ("getitem", "narrow", "add", "add_", "iadd"),
}
_KINDS = {name: kind for kind, names in _STEPS.items() for name in names}
_ARITHMETIC = ("multiply", "divide", "subtract", "dequantize")
# A dequantization is a few steps. The limit keeps the search out of the rest of the model.
_MOST_STEPS = 12


@dataclass(frozen=True)
class Step:
    node: Node
    kind: str
    source: Node
    operand: Any = None


@dataclass(frozen=True)
class Dequantization:
    root: Node  # an fp8 or int8 tensor, or one of torchao's
    steps: tuple[Step, ...] = ()

    def read(self, transposed: bool, dtype: torch.dtype, writes: Writes) -> ForeignWeight:
        """The weight, for a product in this dtype. `transposed`: the last step gives [K, N]."""
        self._check_steps(dtype)
        is_torchao = is_torchao_tensor(example(self.root))
        if is_torchao and all(step.kind != "dequantize" for step in self.steps):
            return read_for_linear(Part.of(self.root), self._is_flipped() != transposed)
        if self.steps:
            self._check_writes(writes)
        if is_torchao:
            return read_values(Part.of(self.root), self._is_flipped() != transposed)
        return self._read_bytes(transposed, dtype)

    def _check_writes(self, writes: Writes) -> None:
        """The op reads the codes and scales later than the steps did, and again for a gradient."""
        operands = (step.operand for step in self.steps if isinstance(step.operand, Node))
        chains = [*map(spreading_of, operands)]
        tensors = [self.root, *(node for chain in chains for node in chain)]
        readers = [self.steps[0].node, *(node for chain in chains for node in chain[:-1])]
        if writes.may_change(tensors, readers):
            raise Unsupported("the graph may write to the weight or to its scales")

    def _check_steps(self, dtype: torch.dtype) -> None:
        is_exact = True
        for step in self.steps:
            value = example(step.node)
            if step.kind == "other":
                raise Unsupported(f"{op_name(step.node)} changes the dequantized weight")
            if value.device != example(self.root).device:
                raise Unsupported("the weight is copied from another device")
            if is_torchao_tensor(value):
                continue
            is_exact = is_exact and step.kind not in _ARITHMETIC
            # All three dtypes hold any code. A scaled value may be rounded only as finely as x is.
            if value.dtype not in (DTYPE_NAMES if is_exact else (dtype, torch.float32)):
                raise Unsupported(f"the weight passes through {value.dtype} on its way to {dtype}")
            if sum(not _reads_sizes(user) for user in step.node.users) > 1:
                raise Unsupported("its dequantized weight has another consumer")
        if self.steps and example(self.steps[-1].node).requires_grad:
            raise Unsupported("its scales need a gradient")

    def _is_flipped(self) -> bool:
        is_flipped = False
        for step in self.steps:
            if step.kind == "permute":
                is_flipped ^= _permutation(step) == (1, 0)
            elif step.kind not in ("cast", "copy", "dequantize"):
                raise Unsupported(f"{op_name(step.node)} changes the dequantized weight")
        return is_flipped

    def _read_bytes(self, transposed: bool, dtype: torch.dtype) -> ForeignWeight:
        state = ScaledBytes(Part.of(self.root))
        for step in self.steps:
            if step.kind == "permute":
                state.permute(_permutation(step))
            elif step.kind == "reshape":
                state.reshape(Part.of(step.node).shape)
            elif step.kind == "subtract":
                state.subtract(step.operand)
            elif step.kind == "multiply":
                state.multiply(step.operand)
            elif step.kind == "divide":
                state.divide(step.operand)
        if transposed:
            state.permute((1, 0))
        return state.finish(dtype)


def find_dequantization(node: Node, steps_left: int = _MOST_STEPS) -> Dequantization | None:
    value = example(node)
    if not isinstance(value, Tensor):
        return None
    if is_plain(value) and is_byte_tensor(value):
        return Dequantization(node)
    for step in _possible_steps(node) if steps_left else ():
        # torchao's other ops change its inner tensors, and the result is read as it is.
        if is_torchao_tensor(value) and step.kind != "permute":
            break
        if before := find_dequantization(step.source, steps_left - 1):
            return Dequantization(before.root, (*before.steps, step))
    return Dequantization(node) if is_torchao_tensor(value) else None


def _possible_steps(node: Node) -> list[Step]:
    kind = _KINDS.get(torch_name(node) or "")
    if kind is None or not node.args or not isinstance(first := node.args[0], Node):
        is_reflected = kind == "multiply" and len(node.args) == 2 and not node.kwargs
        second = node.args[1] if is_reflected else None
        return [Step(node, "multiply", second, node.args[0])] if isinstance(second, Node) else []
    if kind == "dequantize" and not is_torchao_tensor(example(first)):
        return []
    if kind == "reshape" and example(node).dtype != example(first).dtype:
        return []
    if kind not in ("multiply", "divide", "subtract"):
        return [] if "out" in node.kwargs else [Step(node, kind, first)]
    if len(node.args) != 2 or node.kwargs:
        return []
    second = node.args[1]
    steps = [Step(node, kind, first, second)]
    if torch_name(node) in ("mul", "multiply") and isinstance(second, Node):
        steps.append(Step(node, kind, second, first))
    # A scale may be cast from fp8 too. It is the operand that is broadcast.
    return sorted(steps, key=lambda step: not has_shape_of(step.source, node))


def _reads_sizes(node: Node) -> bool:
    return op_name(node) in ("size", "shape", "numel", "stride", "dim")


def _permutation(step: Step) -> tuple[int, ...]:
    """Found by running the step on a tensor whose sizes tell its dimensions apart."""
    node = step.node
    probe = torch.empty([*range(2, example(step.source).dim() + 2)], device="meta")
    arguments, named = torch.fx.map_arg((node.args[1:], node.kwargs), example)
    if node.op == "call_method":
        result = getattr(probe, str(node.target))(*arguments, **named)
    else:
        result = node.target(probe, *arguments, **named)  # type: ignore[operator]
    return tuple(int(size) - 2 for size in result.shape)
