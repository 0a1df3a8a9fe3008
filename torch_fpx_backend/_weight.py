"""What a quantized layer's weight is: a tensor of the dense shape, over the codes and scales.

A write is never lost or rounded. One that scales whole rows goes into the row scales, and any
other that changes a value gives the layer a dense weight again. A weight that belongs to no layer
of ours keeps those dense values itself.
"""

import logging
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from . import _ops
from ._base.form import Form
from ._base.pickles import restore_weight
from ._formats.forms import as_weight
from ._formats.packed_bytes import unguarded
from ._torch_private import (
    Op,
    forbid_data_ptr,
    is_composite,
    make_wrapper_subclass,
    never_traced,
    no_torch_function,
    stock_linear,
    tree_leaves,
    tree_map_only,
    without_torch_function,
    written_arguments,
)

_log = logging.getLogger("torch_fpx_backend.weight")

_FROZEN = "a quantized weight cannot be trained. Leave its layer unquantized, or add an adapter"
_DATA: Any = Tensor.data
_NO_MEMORY = (
    "a quantized weight has no dense memory to share, as by `tensor.data = layer.weight`; "
    "use layer.dequantize()"
)


class Layer(Protocol):
    """What a write needs of the layer that a weight came from."""

    _was_conv1d: bool
    _is_weight_initialized: bool
    _has_own_forward: bool

    def _check_writable(self, codes: Tensor) -> None: ...
    def _write_weight(self, codes: Tensor, values: Tensor) -> Tensor | None: ...


class _NoLayer:
    """The owner of a weight that stands alone, or that another library's module holds."""

    _was_conv1d = False
    _is_weight_initialized = True
    _has_own_forward = True

    def __init__(self, is_temporary: bool) -> None:
        self.is_temporary = is_temporary  # as a cast of a layer's weight is

    def _check_writable(self, codes: Tensor) -> None:
        pass

    def _write_weight(self, codes: Tensor, values: Tensor) -> Tensor:
        if not self.is_temporary:
            _warn_of_write(tuple(values.shape))
        return dense_values(values)


@cache  # A host writes to all of a model's weights at once.
def _warn_of_write(shape: tuple[int, ...]) -> None:
    _log.warning("a packed %s weight was written to, so it is now dense", [*shape])


class _Dequantizing(Tensor):
    """It has no memory of its own, and ops read its dequantized values."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]
    _writes = 0  # to any weight, so that a view can tell that its values may be old

    def dense(self) -> Tensor:
        raise NotImplementedError

    def _whole(self) -> "FpxWeight | None":
        raise NotImplementedError

    def _part_of(self, whole: Tensor) -> Tensor:
        """This tensor's elements among the dense values of the whole weight."""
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

    @property
    def _is_hf_initialized(self) -> bool:
        """transformers initializes a weight only if this is false, and sets it on a loaded one."""
        whole = self._whole()
        return whole is None or whole._layer is None or whole._layer._is_weight_initialized

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        if (whole := self._whole()) is not None and whole._layer is not None:
            whole._layer._is_weight_initialized = value

    def _back_with(self, values: Tensor) -> None:
        """`dense.data = self` takes a tensor's memory, and gives us no say."""
        if type(values) is Tensor and not torch.compiler.is_compiling():
            with without_torch_function():
                _DATA.__set__(self, values)

    def data_ptr(self) -> int:
        raise RuntimeError(_NO_MEMORY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self._replace_data(value)
        elif name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def _replace_data(self, values: Tensor) -> None:
        raise RuntimeError("the data of a view of a quantized weight cannot be replaced")

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise RuntimeError(_FROZEN)
        return self

    # torch's own forms of the next four read a tensor's memory.
    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if not copy:
            raise BufferError(_NO_MEMORY)
        return self.clone().__dlpack__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(op):
            # Only inference mode leaves these whole. Their parts tell a view from a copy.
            return op.decompose(*args, **kwargs)
        leaves = tree_leaves(written_arguments(op, args, kwargs))
        if written := [each for each in leaves if isinstance(each, _Dequantizing)]:
            return _write(op, args, kwargs, written)
        first = args[0] if args else None
        if isinstance(first, FpxWeight) and op in _ALIASES:
            with _mode_for_view_of(first):
                return first._alias()
        if isinstance(first, FpxWeight) and op in _MOVES and first._moves_packed(kwargs):
            return first._moved(op, args[1:], kwargs)
        args, kwargs = tree_map_only(_Dequantizing, lambda x: x.dense(), (args, kwargs))
        result = op(*args, **kwargs)
        if isinstance(first, _Dequantizing) and (op.is_view or op in _UNDECLARED_VIEWS):
            with _mode_for_view_of(first):
                return tree_map_only(Tensor, lambda x: _view(x, first._whole()), result)
        return result


_aten = torch.ops.aten
_ALIASES = (_aten.detach.default, _aten.alias.default)
_MOVES = (_aten._to_copy.default, _aten._pin_memory.default, _aten.is_pinned.default)
_UNDECLARED_VIEWS = (_aten.unsafe_split.Tensor, _aten.unsafe_split_with_sizes.default)
_SCALINGS: dict[Op, Any] = {
    _aten.mul_.Tensor: torch.mul,
    _aten.mul_.Scalar: torch.mul,
    _aten.div_.Tensor: torch.div,
    _aten.div_.Scalar: torch.div,
}


def _mode_for_view_of(base: Tensor) -> torch.inference_mode:
    # Autograd ties a view to its base's version, which an inference tensor lacks.
    return torch.inference_mode(base.is_inference())


def _write(op: Op, args: Sequence[Any], kwargs: dict[str, Any], written: list[Any]) -> Any:
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} cannot change the shape or memory of a quantized weight")
    wholes = {id(each): _writable(each._whole()) for each in written}
    _Dequantizing._writes += 1
    first = args[0]
    if op in _SCALINGS and isinstance(first, FpxWeight) and first._scale_rows(op, args[1]):
        return first
    if op is _aten.copy_.default and isinstance(first, FpxWeight) and first._copy_bytes(args[1]):
        return first
    weights = {id(whole.codes): whole for whole in wholes.values()}
    values = {key: weight.dense() for key, weight in weights.items()}

    def real(tensor: _Dequantizing) -> Tensor:
        whole = wholes.get(id(tensor))
        return tensor.dense() if whole is None else tensor._part_of(values[id(whole.codes)])

    args, kwargs = tree_map_only(_Dequantizing, real, (args, kwargs))
    result = op(*args, **kwargs)
    for key, weight in weights.items():
        if weight._successor() is None:
            # On the codes, which every alias and view of this weight shares.
            vars(weight.codes)["_successor"] = weight._hand_to_layer(values[key])
    return result


def _writable(weight: "FpxWeight | None") -> "FpxWeight":
    if weight is None:
        raise RuntimeError(_DETACHED)
    if weight._layer is not None and weight._successor() is None:
        weight._layer._check_writable(weight.codes)
    return weight


_DETACHED = (
    "this quantized weight is read-only, because it has lost its layer in compiled code or an old "
    "pickle. Write to layer.weight outside torch.compile, or work on layer.dequantize()"
)


class WeightView(_Dequantizing):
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
        forbid_data_ptr(view, _NO_MEMORY)
        return view

    def __init__(self, values: Tensor) -> None:
        self.values_ = values

    def dense(self) -> Tensor:
        if self._source is not None and self._source[1] != _Dequantizing._writes:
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
        view._source = whole, _Dequantizing._writes
    return view


class _Transposed(WeightView):
    """weight.T, which is not dequantized for a product."""

    _source: "tuple[FpxWeight, int]"

    @staticmethod
    def __new__(cls, weight: "FpxWeight") -> "_Transposed":
        layout = {"strides": (1, weight.depth), "dtype": weight.dtype, "device": weight.device}
        view: _Transposed = make_wrapper_subclass(cls, weight.shape[::-1], **layout)
        forbid_data_ptr(view, _NO_MEMORY)
        return view

    def __init__(self, weight: "FpxWeight") -> None:
        self._source = weight, _Dequantizing._writes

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
_TRANSPOSES = (Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t)  # type: ignore[attr-defined]


class FpxWeight(_Dequantizing):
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
        forbid_data_ptr(weight, _NO_MEMORY)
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
            copy._layer = _NoLayer(getattr(self._layer, "is_temporary", True) and not is_held)
        return copy

    def _parts(self) -> tuple[Tensor, Tensor]:
        return self.codes, self.scales

    def _copy_bytes(self, source: Any) -> bool:
        """False unless it stands alone and the source is packed like it. It is then packed too."""
        if not (isinstance(self._layer, _NoLayer) and is_packed_matrix(source)):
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
            _DATA.__set__(self, other)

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
            raise RuntimeError(_DETACHED)
        return self._layer._write_weight(self.codes, values)

    @never_traced  # type: ignore[untyped-decorator]
    def _replace_data(self, values: Tensor) -> None:
        _Dequantizing._writes += 1
        if isinstance(self._layer, _NoLayer) and is_packed_matrix(values):
            new = values._alias() if isinstance(values._layer, _NoLayer) else values._copied()
            self._share_layout_of(new)
            vars(self).update(vars(new), _is_alias=self._is_alias)
        elif (successor := _writable(self)._successor()) is not None:
            successor.data = dense_values(values)
        else:
            self._new_data = vars(self.codes)["_replacement"] = self._hand_to_layer(values.detach())
        self._refresh_memory()

    def _refresh_memory(self) -> None:
        is_real = not (self._is_traced() or self.codes.is_meta)
        is_shared = self._is_alias and not isinstance(self._layer, _NoLayer)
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
            if is_packed_matrix(weight) and not isinstance(x, _Dequantizing):
                return packed_linear(
                    x, weight.codes, weight.scales, weight.format, weight.depth, bias
                )
        if func is nn.functional.embedding:
            indices, weight, max_norm = _embedding_operands(*args, **kwargs)
            if is_packed_matrix(weight) and max_norm is None:
                packed = (weight.codes, weight.scales, weight.format, weight.depth)
                return packed_embedding(indices, *packed, weight.dtype)
        if not torch.compiler.is_compiling() and func in _TRANSPOSES and _is_for_a_product(*args):
            with _mode_for_view_of(args[0]):
                return _Transposed(args[0])
        if func in _IN_PLACE:
            return _call_in_place(func, args, kwargs)
        with without_torch_function():
            if torch.compiler.is_exporting() and _only_reads(func):
                # An exported program cannot make a tensor subclass.
                args, kwargs = tree_map_only(FpxWeight, FpxWeight.dense, (args, kwargs))
            result = func(*args, **kwargs)
        if func == _DATA.__get__ and not torch.compiler.is_compiling():
            result._refresh_memory()
        return result


def standalone(codes: Tensor, scales: Tensor, *description: Any) -> FpxWeight:
    """A weight that belongs to no layer, on this memory."""
    weight = FpxWeight(codes.detach(), scales.detach().view(torch.int32), *description)
    weight._layer = _NoLayer(is_temporary=False)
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
    return result if successor is None or isinstance(result._layer, _NoLayer) else successor


def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, format: str, size_k: int, bias: Tensor | None
) -> Tensor:
    """Skips the packed bytes' __torch_function__, unless another operand has one too."""
    # Dynamo skips it in the compiled graph only if it has traced it.
    if has_torch_function_variadic(x, bias) or is_dynamo_compiling():
        return _ops.linear(x, codes, scales, format, size_k, bias)
    with without_torch_function():
        return _ops.linear(x, codes, scales, format, size_k, bias)


def packed_embedding(
    indices: Tensor, codes: Tensor, scales: Tensor, format: str, size_k: int, dtype: torch.dtype
) -> Tensor:
    out: Tensor = torch.ops.fpx.embedding(
        indices, codes, scales, format, size_k, _ops.dtype_name(dtype)
    )
    return out


def _embedding_operands(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> tuple[Any, Any, Any]:
    """The others change only the weight's gradient."""
    return input, weight, max_norm


def linear_operands(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    """Binds F.linear's arguments, however they were passed."""
    return input, weight, bias


def dense_values(tensor: Tensor) -> Tensor:
    return tensor.dense() if isinstance(tensor, _Dequantizing) else tensor
