"""What a call that reaches __torch_function__ does with its tensors, by its schema or its name."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._torch_private import (
    Op,
    may_write,
    overloads_of,
    schema_name,
    tree_leaves,
    written_arguments,
)

# Python's operators that ATen has under another name.
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift", "invert"),
)
_ARITHMETIC = {
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
    *("floor_divide", "divide", "true_divide", "multiply", "subtract", "negative"),
    # These combine the bytes of a stack of models, and may keep their dtype.
    *("sum", "prod", "amax", "amin", "aminmax", "max", "min", "median", "mode", "kthvalue"),
}
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
REDUCING_COLLECTIVES = ("all_reduce", "reduce")


def name_of(func: Any) -> str:
    """The same for a method, a function, an op and their foreach forms. Others' ops have "::"."""
    name = schema_name(func) or getattr(func, "__name__", "")
    return name.removeprefix("aten::").removeprefix("_foreach_")


def is_foreach(func: Any) -> bool:
    return "_foreach_" in getattr(func, "__name__", "")


def is_write(func: Any, name: str, kwargs: dict[str, Any]) -> bool:
    if "::" in name:
        return may_write(func, kwargs)
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        return True
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in _ASSIGNMENTS or name in REDUCING_COLLECTIVES


def destinations(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors whose elements a write may change."""
    name, operands = name_of(func), [*args, *kwargs.values()]
    if torch.Tag.inplace_view in _tags(name) or name == "share_memory_":
        return []
    if isinstance(func, Op) or "::" in name:
        return tree_leaves(written_arguments(func, args, kwargs))
    if kwargs.get("out") is not None:
        return tree_leaves(kwargs["out"])
    return tree_leaves(operands[0])


def passes_elements_on(name: str) -> bool:
    """False for an attribute, a new tensor of the same kind, and a custom op."""
    is_new = name.startswith("new") or name.endswith("_like")
    return not (is_new or name == "__get__" or "::" in name)


def is_arithmetic(name: str) -> bool:
    return name in _ARITHMETIC or (torch.Tag.pointwise in _tags(name) and name != "clone")


def pick(operands: Sequence[Any], indices: list[int]) -> list[Any]:
    """A foreach op's operands for some of its tensors."""

    def some_of(operand: Any) -> Any:
        if isinstance(operand, list | tuple):
            return [operand[index] for index in indices]
        return operand[indices] if isinstance(operand, torch.Tensor) and operand.dim() else operand

    return [*map(some_of, operands)]


@functools.cache
def _tags(name: str) -> set[torch.Tag]:
    op: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    return {tag for each in overloads_of(op) for tag in each.tags} if schema_name(op) else set()
