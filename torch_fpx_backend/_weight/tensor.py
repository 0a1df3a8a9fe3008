"""The weight itself, and what it can do while it stays packed."""

import logging
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .. import _ops
from .._base.form import Form
from .._base.pickles import restore_weight
from .._formats.forms import as_weight
from .._formats.packed_bytes import unguarded
from .._torch_private import (
    Op,
    forbid_data_ptr,
    make_wrapper_subclass,
    never_traced,
    stock_linear,
    tree_map_only,
    without_torch_function,
)
from .base import DATA, NO_MEMORY, Dequantizing, dense_values
from .calls import embedding_operands, linear_operands, packed_embedding, packed_linear
from .owners import Layer, NoLayer
from .views import Transposed, Viewable, mode_for_view_of
from .writes import DETACHED, writable

_log = logging.getLogger("torch_fpx_backend.weight")

_aten = torch.ops.aten
_ALIASES = (_aten.detach.default, _aten.alias.default)
_MOVES = (_aten._to_copy.default, _aten._pin_memory.default, _aten.is_pinned.default)
_SCALINGS: dict[Op, Any] = {
    _aten.mul_.Tensor: torch.mul,
    _aten.mul_.Scalar: torch.mul,
    _aten.div_.Tensor: torch.div,
    _aten.div_.Scalar: torch.div,
}


_TRANSPOSES = (Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t)  # type: ignore[attr-defined]


class FpxWeight(Viewable):
    """F.linear, F.embedding and `to` run on the packed form. Any other op dequantizes first.

    `form` has the fields of a Form, for a weight that is not itself the packed matrix.
    """

    _layer: Layer | None = None
    _is_alias = False  # such as `.data`, which keeps its values when the weight's data is replaced
    _new_data: Tensor | None = None
    _is_read_out = False  # a layer's `weight.data` or `weight.detach()`, whose casts are dense
    form: Any = None

    @staticmethod
    def __new__(
        cls,
        codes: Tensor,
        scales: Any = None,
        format: str = "",
        depth: int = 0,
        dtype: torch.dtype | None = None,
        form: Any = None,
        requires_grad: bool = False,
    ) -> Any:
        if scales is None:  # accelerate rebuilds a parameter by calling its class.
            return nn.Parameter(codes, requires_grad)
        with without_torch_function():
            shape, device = form[1] if form else (scales.shape[0], depth), codes.device
        weight: FpxWeight = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        # Its address would be null, and C code that reads there crashes the process.
        forbid_data_ptr(weight, NO_MEMORY)
        return weight

    def __init__(
        self,
        codes: Tensor,
        scales: Any = None,
        format: str = "",
        depth: int = 0,
        dtype: torch.dtype | None = None,
        form: Any = None,
        requires_grad: bool = False,
    ) -> None:
        if scales is None:
            return
        self.codes = codes
        self.scales: Tensor = scales
        self.format = format
        self.depth = depth
        self.form = form

    def _description(self) -> tuple[Any, ...]:
        return (self.format, self.depth, self.dtype, *([self.form] if self.form else []))

    def _alias(self) -> "FpxWeight":
        alias = FpxWeight(self.codes, self.scales, *self._description())
        alias._layer, alias._is_alias, alias._new_data = self._layer, True, self._replacement()
        alias._is_read_out = self._is_dense_when_cast() or (
            isinstance(self._layer, nn.Module) and not self._is_alias
        )
        return alias

    def _run_packed(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op in _ALIASES:
            with mode_for_view_of(self):
                return self._alias()
        return (
            self._moved(op, args, kwargs) if op in _MOVES and self._moves_packed(kwargs) else None
        )

    def _write_packed(self, op: Op, args: Sequence[Any]) -> bool:
        if op in _SCALINGS:
            return self._scale_rows(op, args[0])
        return op is _aten.copy_.default and self._copy_bytes(args[0])

    def _is_dense_when_cast(self) -> bool:
        return self._is_read_out and not isinstance(self, nn.Parameter)

    def _is_traced(self) -> bool:
        """torch 2.11 does not say that it is compiling while it runs an op on fake tensors."""
        is_real = type(unguarded(self.codes)) in (Tensor, nn.Parameter)
        return torch.compiler.is_compiling() or not is_real

    def _moves_packed(self, options: dict[str, Any]) -> bool:
        if self._successor() is not None or self._is_dense_when_cast() or self.form:
            return False
        if self._is_traced():
            # A write to a cast would raise in compiled code, and the backend sees through one.
            is_moved = options.get("device") not in (None, self.device)
            if torch.compiler.is_exporting() or not is_moved:
                return False
        is_split = hasattr(self.codes, "device_mesh")
        return (options.get("dtype") or self.dtype) in _ops.DTYPE_NAMES and not is_split

    def _moved(self, op: Op, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """A copy, as the cast of a dense tensor is."""
        options = {key: value for key, value in options.items() if key != "memory_format"}
        dtype = options.pop("dtype", None) or self.dtype
        codes, scales = (op(unguarded(part), *args, **options) for part in self._parts())
        if op is _aten.is_pinned.default:
            return codes and scales
        copy = FpxWeight(codes, scales, self.format, self.depth, dtype)
        if not self._is_traced():
            is_held = isinstance(self, nn.Parameter)
            copy._layer = NoLayer(getattr(self._layer, "is_temporary", True) and not is_held)
        return copy

    def _parts(self) -> tuple[Tensor, Tensor]:
        return self.codes, self.scales

    def _copy_bytes(self, source: Any) -> bool:
        """False unless it stands alone and the source is packed like it. It is then packed too."""
        if not (isinstance(self._layer, NoLayer) and is_packed_matrix(source)):
            return False
        if (source.shape, source.format) != (self.shape, self.format) or self.form:
            return False
        if self._replacement() is not None:
            return False
        for own, new in zip(self._parts(), source._parts(), strict=True):
            with torch.inference_mode(own.is_inference()):
                own.data = own.to(self.device)  # A move of its dense values left them behind.
                own.copy_(unguarded(new))
        if vars(self.codes).pop("_successor", None) is not None:
            self._share_layout_of(FpxWeight(*self._parts(), *self._description()))
        return True

    def _share_layout_of(self, other: "FpxWeight") -> None:
        with without_torch_function():
            DATA.__set__(self, other)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """What it takes, which hosts plan their memory by."""
        successor = self._successor()
        return self.codes.nbytes + self.scales.nbytes if successor is None else successor.nbytes

    def _successor(self) -> Tensor | None:
        """The dense parameter that has taken over since a write."""
        if (replacement := self._replacement()) is not None or self._layer is None:
            return replacement
        return vars(self.codes).get("_successor")

    def _replacement(self) -> Tensor | None:
        if self._layer is None or self._is_alias:
            return self._new_data
        return vars(self.codes).get("_replacement")

    def dense(self) -> Tensor:
        if (successor := self._successor()) is not None:
            return successor.detach()
        if hasattr(self.codes, "device_mesh"):
            raise RuntimeError("the weight is split across ranks; use the layer, or its dequantize")
        _log.info("an op other than linear dequantizes a %s weight", self.format)
        matrix = _ops.dequantize(self.codes, self.scales, self.format, self.depth, self.dtype)
        return as_weight(matrix, Form(*self.form)).contiguous() if self.form else matrix

    def _whole(self) -> "FpxWeight":
        return self

    def _part_of(self, whole: Tensor) -> Tensor:
        return whole

    def _scale_rows(self, op: Op, operand: Any) -> bool:
        """False if the row scales cannot take the change."""
        factor = torch.as_tensor(operand, dtype=torch.float64, device=self.device)
        if self._successor() is not None:
            return False
        # The rows that a caller means in a Conv1D's weight are our columns.
        has_own_rows = not (self.form or self._layer is None or self._layer._was_conv1d)
        knows_rows = factor.numel() == 1 or has_own_rows
        is_by_rows = factor.dim() <= 2 and factor.shape[-1:] in ((), (1,))
        if not (knows_rows and is_by_rows):
            return False
        scales = unguarded(self.scales).detach().view(torch.float32).unsqueeze(1)
        scaled = _SCALINGS[op](scales.double(), factor).float()
        if not scaled.isfinite().all():
            return False
        with torch.inference_mode(scales.is_inference()):
            scales.copy_(scaled)
        return True

    def _hand_to_layer(self, values: Tensor) -> Tensor | None:
        if self._layer is None:
            raise RuntimeError(DETACHED)
        return self._layer._write_weight(self.codes, values)

    @never_traced  # type: ignore[untyped-decorator]
    def _replace_data(self, values: Tensor) -> None:
        Dequantizing._writes += 1
        if isinstance(self._layer, NoLayer) and is_packed_matrix(values):
            new = values._alias() if isinstance(values._layer, NoLayer) else values._copied()
            self._share_layout_of(new)
            vars(self).update(vars(new), _is_alias=self._is_alias)
        elif (successor := writable(self)._successor()) is not None:
            successor.data = dense_values(values)
        else:
            self._new_data = vars(self.codes)["_replacement"] = self._hand_to_layer(values.detach())
        self._refresh_memory()

    def _refresh_memory(self) -> None:
        is_real = not (self._is_traced() or self.codes.is_meta)
        is_shared = self._is_alias and not isinstance(self._layer, NoLayer)
        if is_real and (is_shared or self._successor() is not None):
            self._back_with(self.dense())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle stays packed, and leaves the layer behind."""
        is_parameter = isinstance(self, nn.Parameter)
        if self._successor() is not None:
            return self.__deepcopy__({}).__reduce_ex__(protocol)
        parts = (unguarded(part).detach() for part in self._parts())
        return restore_weight, (is_parameter, *parts, *self._description())

    def _copied(self) -> "FpxWeight":
        parts = (unguarded(part).clone() for part in self._parts())
        return standalone(*parts, *self._description())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        is_of_layer = isinstance(self._layer, nn.Module) and not is_parameter
        copy = self.clone() if is_of_layer or self._successor() is not None else self._copied()
        return nn.Parameter(copy, False) if is_parameter else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FpxWeight({self.format}, {[*self.shape]}, {self.dtype}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if self._successor() is not None:  # A compiler would read the codes from before the write.
            raise RuntimeError("a write has replaced this weight, so take layer.weight again")
        return ["codes", "scales"], self._description()

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], description: tuple[Any, ...], *_: Any
    ) -> "FpxWeight":
        return FpxWeight(inner["codes"], inner["scales"], *description)

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is stock_linear:
            x, weight, bias = linear_operands(*args, **kwargs)
            if is_packed_matrix(weight) and not isinstance(x, Dequantizing):
                return packed_linear(
                    x, weight.codes, weight.scales, weight.format, weight.depth, bias
                )
        if func is nn.functional.embedding:
            indices, weight, max_norm = embedding_operands(*args, **kwargs)
            if is_packed_matrix(weight) and max_norm is None:
                packed = (weight.codes, weight.scales, weight.format, weight.depth)
                return packed_embedding(indices, *packed, weight.dtype)
        if not torch.compiler.is_compiling() and func in _TRANSPOSES and _is_for_a_product(*args):
            with mode_for_view_of(args[0]):
                return Transposed(args[0])
        if func in _IN_PLACE:
            return _call_in_place(func, args, kwargs)
        with without_torch_function():
            if torch.compiler.is_exporting() and _only_reads(func):
                # An exported program cannot make a tensor subclass.
                args, kwargs = tree_map_only(FpxWeight, FpxWeight.dense, (args, kwargs))
            result = func(*args, **kwargs)
        if func == DATA.__get__ and not torch.compiler.is_compiling():
            result._refresh_memory()
        return result


def standalone(codes: Tensor, scales: Tensor, *description: Any) -> FpxWeight:
    """A weight that belongs to no layer, on this memory."""
    weight = FpxWeight(codes.detach(), scales.detach().view(torch.int32), *description)
    weight._layer = NoLayer(is_temporary=False)
    return weight


def is_packed_matrix(weight: Any) -> TypeGuard[FpxWeight]:
    return isinstance(weight, FpxWeight) and not weight.form and weight._successor() is None


def _is_for_a_product(weight: Any = None) -> bool:
    """The transposes of other weights have memory, which `dense.data = weight.T` needs."""
    return is_packed_matrix(weight) and getattr(weight._layer, "_has_own_forward", False)


def _only_reads(func: Any) -> bool:
    name = getattr(getattr(func, "__self__", func), "__name__", "")
    return name not in ("data", "detach") and (name.endswith("__") or not name.endswith("_"))


_IN_PLACE = {
    getattr(Tensor, name)
    for op in ("add", "sub", "mul", "div")
    for name in (f"{op}_", f"__i{op}__")
} | {Tensor.copy_, Tensor.__setitem__}


@never_traced  # type: ignore[untyped-decorator]
def _call_in_place(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`layer.weight += change` assigns the result, and a dense layer takes only a parameter."""
    with without_torch_function():
        result = func(*args, **kwargs)
    if not isinstance(result, FpxWeight):
        return result
    result._refresh_memory()
    successor = result._successor()
    return result if successor is None or isinstance(result._layer, NoLayer) else successor
