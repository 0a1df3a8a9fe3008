"""The tensor type of a layer's codes and scales, which may be moved but not computed with.

Code that walks a model's parameters or its state dict takes every tensor for numbers. So views and
copies keep this type, and a write to any of them may only copy other packed bytes in.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .._base.import_hook import when_imported
from .._experts_op import experts_linear_op
from .._ops import linear_no_grad_op, linear_op
from .._torch_private import (
    TRACING_MODULES,
    dispatch_foreach_ops,
    fake_as_plain_tensor,
    outside_dynamo,
    trace_as_plain_tensor,
    tree_leaves,
    tree_map_only,
    without_torch_function,
)
from . import calls

_Tensor = TypeVar("_Tensor", bound=Tensor)
_NOT_NUMBERS = (
    "codes and scales are the packed bytes of a quantized weight, and arithmetic on them would "
    "ruin it. Apply it to the floating-point parameters only"
)
_DATA: Any = Tensor.data
_READERS = (torch.ops.fpx.dequantize, torch.ops.fpx.dequantize_for, torch.ops.fpx.embedding)


@dataclass
class Clearing:
    """What the codes and scales of one layer share, so that zeroing them gives a zero weight."""

    zero_byte: int = 0
    has_cleared_codes: bool = False


class PackedBytes(Tensor):
    _clearing: Clearing | None = Clearing()  # None for a part of the bytes

    @staticmethod
    def __new__(cls, data: Tensor, *_: Any, **__: Any) -> Any:
        """accelerate rebuilds a parameter by calling its class."""
        return guarded(nn.Parameter(unguarded(data), requires_grad=False))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Dynamo cannot read an op's schema, and must trace these.
        if func in (linear_no_grad_op, linear_op, experts_linear_op, *_READERS):
            return _call(func, types, args, kwargs)
        name = calls.name_of(func)
        if calls.is_write(func, name, kwargs):
            return _write(func, args, kwargs)
        result = _call(func, types, args, kwargs)
        if calls.passes_elements_on(name) and _holds_tensors(result):
            return _mark(result, func, [*args, *kwargs.values()])
        return result

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        """A packed weight stays frozen, but one that a write makes dense follows the wish."""
        self._wants_grad = value

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> Tensor:
        return _like(_DATA.__get__(self), self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if _is_computed(value, self):
            _check_unchanged(self, value)
            value = self.to(value.device)
        _DATA.__set__(self, value)

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.permute([*range(self.dim())][::-1])

    @property
    def mT(self) -> Tensor:  # type: ignore[override]
        return self.transpose(-2, -1)

    def module_load(self, other: Tensor, assign: bool = False) -> Tensor:
        return (other if assign else self.copy_(other)).detach()

    def numpy(self, *, force: bool = False) -> Any:
        array = unguarded(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __format__(self, spec: str) -> str:
        return format(unguarded(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return guarded(copy.deepcopy(unguarded(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files hold plain tensors."""
        return unguarded(self).__reduce_ex__(protocol)


class _Computed(Tensor):
    """A cast of packed bytes, or arithmetic on them. The type spreads, and survives a cast back."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if PackedBytes in types:
            return NotImplemented
        if calls.name_of(func) == "copy_" and len(args) > 1:
            if calls.is_foreach(func):
                return [to.copy_(source) for to, source in zip(*args[:2], strict=True)]
            if _may_be_stored_bytes(args[0]):
                return _copy_computed(*args[:2])
        result = super().__torch_function__(func, (cls,), args, kwargs)
        # One number, such as a norm, is a statistic and no longer the bytes.
        return result.as_subclass(Tensor) if type(result) is cls and not result.dim() else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


fake_as_plain_tensor(PackedBytes)
for _name in TRACING_MODULES:
    when_imported(_name, partial(trace_as_plain_tensor, PackedBytes))
when_imported("torch._dynamo.variables.torch", partial(dispatch_foreach_ops, PackedBytes))


def _call(func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(types) > 1:
        return _call_unguarded(func, args, kwargs)
    with without_torch_function():
        return func(*args, **kwargs)


def _call_unguarded(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gives the other operands' types their turn."""
    args, kwargs = tree_map_only(PackedBytes, unguarded, (args, kwargs))
    return func(*args, **kwargs)


def _may_be_stored_bytes(tensor: Tensor) -> bool:
    """Packed bytes lose their type in a file, as those of a resumed moving average have."""
    return type(tensor) is Tensor and tensor.dtype in (torch.uint8, torch.int32)


@outside_dynamo
def _copy_computed(destination: Tensor, source: Tensor) -> Tensor:
    """Rounding must not wear the bytes away, and a true change must not pass for bytes."""
    with without_torch_function():
        if not (source.is_floating_point() and _is_unchanged(destination, source)):
            destination.copy_(source)
            destination.__class__ = _Computed
    return destination


def _holds_tensors(result: Any) -> bool:
    is_sequence = type(result) in (list, tuple) or type(result).__module__ == "torch.return_types"
    first = result[0] if is_sequence and result else result
    return isinstance(first, Tensor)


@outside_dynamo  # Compiled code would forget which tensors hold packed bytes.
def _mark(result: Any, func: Any, operands: list[Any]) -> Any:
    """Gives a result that holds packed bytes their type, and one made from them _Computed."""
    if not isinstance(result, Tensor):
        is_foreach = calls.is_foreach(func)
        marked = [
            _mark(each, func, calls.pick(operands, [index]) if is_foreach else operands)
            for index, each in enumerate(result)
        ]
        return type(result)(marked)
    if type(result) is not Tensor or result.dtype == torch.bool:
        return result
    name = calls.name_of(func)
    # In `x.to(codes)` and `x.view_as(codes)`, only the first operand gives its elements.
    sources = tree_leaves(operands if calls.is_arithmetic(name) else operands[0])
    if not (ours := [each for each in sources if isinstance(each, PackedBytes | _Computed)]):
        return result
    with without_torch_function():
        is_cast = result.dtype != ours[0].dtype and name != "view"
        if calls.is_arithmetic(name) or is_cast or _Computed in map(type, ours):
            return result.as_subclass(_Computed) if result.dim() else result
    return _like(result, ours[0])


def _like(moved: Tensor, source: Any) -> Tensor:
    with without_torch_function():
        vars(moved)["_clearing"] = None if moved.nbytes < source.nbytes else source._clearing
    return guarded(moved)


@outside_dynamo
def _write(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    written = calls.destinations(func, args, kwargs)
    packed = [i for i, each in enumerate(written) if isinstance(each, PackedBytes)]
    if not written:  # It changes the tensor object itself, as set_ does.
        with without_torch_function():
            return func(*args, **kwargs)
    if not packed:
        return _call_unguarded(func, args, kwargs)
    if not calls.is_foreach(func):
        _write_packed(written[packed[0]], func, args, kwargs)
        return written[0] if len(written) == 1 else tuple(written)

    def for_some(indices: list[int]) -> tuple[list[Any], dict[str, Any]]:
        named = zip(kwargs, calls.pick([*kwargs.values()], indices), strict=True)
        return calls.pick(args, indices), dict(named)

    # These come first, so that a refusal leaves the other tensors as they were.
    for index in packed:
        _write_packed(written[index], func, *for_some([index]))
    if others := sorted({*range(len(written))} - {*packed}):
        _call_unguarded(func, *for_some(others))
    return written


def _write_packed(
    packed: PackedBytes, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    name = calls.name_of(func).removeprefix("fsdp::")
    operands = [*args, *kwargs.values()]
    if name in ("copy_", "__setitem__"):
        is_copy = name == "copy_"
        source = kwargs.get("other", operands[1]) if is_copy else operands[2]
        source = source[0] if calls.is_foreach(func) else source
        if isinstance(source, Tensor):
            if _is_computed(source, packed):
                _check_unchanged(packed if is_copy else packed[operands[1]], source)
            else:
                _call_unguarded(func, args, kwargs)
            return
    is_zero = name in ("zero_", "fill_", "constant_") and not any(
        each for each in tree_leaves(operands) if each is not packed
    )
    if is_zero and packed._clearing is not None:
        _clear(packed, packed._clearing)
    elif not packed.is_meta and _would_change(func, args, kwargs):
        _refuse()


def _clear(packed: PackedBytes, clearing: Clearing) -> None:
    """A loop that clears a whole layer reaches its scales right after its codes, and is right.

    One that reaches only the scales has taken them for a bias.
    """
    is_codes = packed.dtype == torch.uint8
    follows_codes, clearing.has_cleared_codes = clearing.has_cleared_codes, is_codes
    if not (is_codes or follows_codes):
        _refuse()
    unguarded(packed).fill_(clearing.zero_byte if is_codes else 0)


def _would_change(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tries the write on copies. An average of equal weights changes nothing, and is let go."""
    written, name = calls.destinations(func, args, kwargs), calls.name_of(func)
    # A collective or a custom op may do more than fill its destination.
    if len(written) > 1 or "::" in name or name in calls.REDUCING_COLLECTIVES:
        return True

    def as_number(tensor: Tensor) -> Tensor:
        is_ours = isinstance(tensor, PackedBytes | _Computed)
        return tensor.to(torch.float64, copy=True) if is_ours else tensor

    with without_torch_function():
        args, kwargs = tree_map_only(Tensor, as_number, (args, kwargs))
        try:
            func(*args, **kwargs)
        except (RuntimeError, TypeError):  # such as a bitwise op
            return True
        return not torch.equal(calls.destinations(func, args, kwargs)[0], as_number(written[0]))


def _refuse() -> NoReturn:
    raise RuntimeError(_NOT_NUMBERS)


def _is_computed(value: Any, packed: Tensor) -> bool:
    return isinstance(value, _Computed) or getattr(value, "dtype", packed.dtype) != packed.dtype


def _check_unchanged(packed: Tensor, values: Tensor) -> None:
    """A cast of the bytes, or an average of copies of them, is dropped in favour of the bytes."""
    if not _is_unchanged(packed, values):
        _refuse()


def _is_unchanged(packed: Tensor, values: Tensor) -> bool:
    if packed.is_meta or values.is_meta:
        return True
    # What was cast back to integers may have been through bfloat16, and has been truncated.
    through = values.dtype if values.is_floating_point() else torch.bfloat16
    rounding, truncation = 4 * torch.finfo(through).eps, int(not values.is_floating_point())
    cast = unguarded(packed).to(values.device, through).double()
    return cast.shape == values.shape and cast.allclose(values.double(), rounding, truncation, True)


def replacement(packed: Any, new: Any) -> Any:
    """What a layer keeps when it is given new codes or scales."""
    if not (isinstance(packed, PackedBytes) and isinstance(new, _Computed)):
        return new
    _check_unchanged(packed, new)
    return PackedBytes(packed.to(new.device))


def guarded(tensor: _Tensor) -> _Tensor:
    """Changes the object itself. Fake and distributed tensors keep their own types."""
    if type(tensor) is nn.Parameter:
        tensor._is_param = True
    if type(tensor) in (Tensor, nn.Parameter):
        tensor.__class__ = PackedBytes  # type: ignore[assignment]
    return tensor


def unguarded(tensor: Tensor) -> Tensor:
    """A plain tensor or parameter on the same memory."""
    if type(tensor) is not PackedBytes:
        return tensor
    with without_torch_function():
        plain = tensor.detach()
    return nn.Parameter(plain, False) if isinstance(tensor, nn.Parameter) else plain
