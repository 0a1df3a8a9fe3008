"""What FpxLinear.weight returns: a read-only tensor over the codes and scales."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._torch_private import (
    Op,
    is_composite,
    make_wrapper_subclass,
    no_torch_function,
    tree_leaves,
    tree_map_only,
    without_torch_function,
    written_arguments,
)

_log = logging.getLogger("torch_fpx_backend.weight")

READ_ONLY = (
    "a quantized weight is read-only. Change the weight before quantize_, "
    "or work on a copy from layer.dequantize()"
)


class _ReadOnly(Tensor):
    """Refuses writes, also through its views: they would go to a temporary and be lost."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]
    _is_hf_initialized = True  # After loading, transformers initialises every weight without this.

    def dense(self) -> Tensor:
        raise NotImplementedError

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        raise NotImplementedError

    def _stable_hash_for_caching(self) -> str:
        """What torch.compile's cache on disk knows this graph input by."""
        names, description = self.__tensor_flatten__()
        layouts = [
            (part.shape, part.stride(), part.storage_offset(), part.dtype, part.device)
            for part in (self, *(getattr(self, name) for name in names))
        ]
        return repr((type(self).__name__, description, layouts, self.is_inference()))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise RuntimeError(READ_ONLY)
        return self

    # torch's own forms of the next three read a tensor's memory, and this one has none.
    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, _ReadOnly) for x in tree_leaves(written_arguments(op, args, kwargs))):
            raise RuntimeError(READ_ONLY)
        if is_composite(op):
            # Only inference mode leaves these whole. Their parts tell a view from a copy.
            return op.decompose(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, FpxWeight) and op in _ALIASES:
            with _mode_for_view_of(first):
                return FpxWeight(first.codes, first.scales, first.format, first.depth, first.dtype)
        args, kwargs = tree_map_only(_ReadOnly, lambda x: x.dense(), (args, kwargs))
        result = op(*args, **kwargs)
        if isinstance(first, _ReadOnly) and (op.is_view or op in _UNDECLARED_VIEWS):
            with _mode_for_view_of(first):
                return tree_map_only(Tensor, WeightView, result)
        return result


_aten = torch.ops.aten
_ALIASES = (_aten.detach.default, _aten.alias.default)
_UNDECLARED_VIEWS = (_aten.unsafe_split.Tensor, _aten.unsafe_split_with_sizes.default)


def _mode_for_view_of(base: Tensor) -> torch.inference_mode:
    # Autograd ties a view to its base's version, which an inference tensor lacks.
    return torch.inference_mode(base.is_inference())


class WeightView(_ReadOnly):
    values_: Tensor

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
        return view

    def __init__(self, values: Tensor) -> None:
        self.values_ = values

    def dense(self) -> Tensor:
        return self.values_

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({self.values_!r})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "WeightView":
        return WeightView(inner["values_"])


class FpxWeight(_ReadOnly):
    """F.linear runs on the packed form. Any other op dequantizes first."""

    @staticmethod
    def __new__(
        cls, codes: Tensor, scales: Tensor, format: str, depth: int, dtype: torch.dtype
    ) -> "FpxWeight":
        shape = (scales.shape[0], depth)
        weight: FpxWeight = make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)
        return weight

    def __init__(
        self, codes: Tensor, scales: Tensor, format: str, depth: int, dtype: torch.dtype
    ) -> None:
        self.codes = codes
        self.scales = scales
        self.format = format
        self.depth = depth

    def dense(self) -> Tensor:
        if hasattr(self.codes, "device_mesh"):
            raise RuntimeError("the weight is split across ranks; use the layer, or its dequantize")
        _log.info("an op other than linear dequantizes a %s weight", self.format)
        return _ops.dequantize(self.codes, self.scales, self.format, self.depth, self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FpxWeight({self.format}, {[*self.shape]}, {self.dtype}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, int, torch.dtype]]:
        return ["codes", "scales"], (self.format, self.depth, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], description: tuple[str, int, torch.dtype], *_: Any
    ) -> "FpxWeight":
        return FpxWeight(inner["codes"], inner["scales"], *description)

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            x, weight, bias = linear_operands(*args, **kwargs)
            if isinstance(weight, FpxWeight) and not isinstance(x, _ReadOnly):
                return _ops.linear(
                    x, weight.codes, weight.scales, weight.format, weight.depth, bias
                )
        with without_torch_function():
            return func(*args, **kwargs)


def linear_operands(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    """Binds F.linear's arguments, however they were passed."""
    return input, weight, bias
