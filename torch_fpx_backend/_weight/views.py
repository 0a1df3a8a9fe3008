"""Ops on the dense values of a quantized weight, and the views that they give."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._torch_private import (
    Op,
    forbid_data_ptr,
    is_composite,
    make_wrapper_subclass,
    stock_linear,
    tree_leaves,
    tree_map_only,
    without_torch_function,
    written_arguments,
)
from .base import NO_MEMORY, Dequantizing
from .writes import write

if TYPE_CHECKING:
    from .tensor import FpxWeight


_UNDECLARED_VIEWS = (
    torch.ops.aten.unsafe_split.Tensor,
    torch.ops.aten.unsafe_split_with_sizes.default,
)


def mode_for_view_of(base: Tensor) -> torch.inference_mode:
    # Autograd ties a view to its base's version, which an inference tensor lacks.
    return torch.inference_mode(base.is_inference())


class Viewable(Dequantizing):
    """Its views remember it, so that a write to one reaches the layer."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(op):
            # Only inference mode leaves these whole. Their parts tell a view from a copy.
            return op.decompose(*args, **kwargs)
        leaves = tree_leaves(written_arguments(op, args, kwargs))
        if written := [each for each in leaves if isinstance(each, Dequantizing)]:
            return write(op, args, kwargs, written)
        first = args[0] if args else None
        if (
            isinstance(first, Dequantizing)
            and (result := first._run_packed(op, args[1:], kwargs)) is not None
        ):
            return result
        if isinstance(first, Dequantizing) and (op.is_view or op in _UNDECLARED_VIEWS):
            with mode_for_view_of(first):
                args, kwargs = tree_map_only(Dequantizing, lambda x: x.dense(), (args, kwargs))
                return tree_map_only(
                    Tensor, lambda x: _view(x, first._whole()), op(*args, **kwargs)
                )
        args, kwargs = tree_map_only(Dequantizing, lambda x: x.dense(), (args, kwargs))
        return op(*args, **kwargs)


class WeightView(Viewable):
    values_: Tensor
    _source: "tuple[FpxWeight, int] | None" = None  # and the count of writes when it was read

    @staticmethod
    def __new__(cls, values: Tensor) -> "WeightView":
        view: WeightView = make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=values.device,
        )
        forbid_data_ptr(view, NO_MEMORY)
        return view

    def __init__(self, values: Tensor) -> None:
        self.values_ = values

    def dense(self) -> Tensor:
        if self._source is not None and self._source[1] != Dequantizing._writes:
            return self._part_of(self._source[0].dense())
        return self.values_

    def _whole(self) -> "FpxWeight | None":
        return None if self._source is None else self._source[0]

    def _part_of(self, whole: Tensor) -> Tensor:
        offset = int(self.storage_offset())
        return whole.view(-1).view(self.dtype).as_strided(self.shape, self.stride(), offset)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({self.dense()!r})"

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "WeightView":
        return WeightView(inner["values_"])


def _view(values: Tensor, whole: "FpxWeight | None") -> WeightView:
    view = WeightView(values)
    view._back_with(values)
    if whole is not None and whole._layer is not None:
        view._source = whole, Dequantizing._writes
    return view


class Transposed(WeightView):
    """weight.T, which is not dequantized for a product."""

    _source: "tuple[FpxWeight, int]"

    @staticmethod
    def __new__(cls, weight: "FpxWeight") -> "Transposed":
        layout = {"strides": (1, weight.depth), "dtype": weight.dtype, "device": weight.device}
        view: Transposed = make_wrapper_subclass(cls, weight.shape[::-1], **layout)
        forbid_data_ptr(view, NO_MEMORY)
        return view

    def __init__(self, weight: "FpxWeight") -> None:
        self._source = weight, Dequantizing._writes

    @cached_property
    def values_(self) -> Tensor:  # type: ignore[override]
        return self._source[0].dense().T

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _MATMULS and not kwargs and isinstance(args[1], cls):
            return stock_linear(args[0], args[1]._source[0])
        with without_torch_function():
            return func(*args, **(kwargs or {}))


_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
