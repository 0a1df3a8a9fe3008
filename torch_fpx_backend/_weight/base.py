"""What a quantized weight and its views have in common: a dense shape, and no memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._torch_private import (
    Op,
    no_torch_function,
    without_torch_function,
)

if TYPE_CHECKING:
    from .tensor import FpxWeight


_FROZEN = "a quantized weight cannot be trained. Leave its layer unquantized, or add an adapter"
DATA: Any = Tensor.data
NO_MEMORY = (
    "a quantized weight has no dense memory to share, as by `tensor.data = layer.weight`; "
    "use layer.dequantize()"
)


class Dequantizing(Tensor):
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

    def _run_packed(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an op that needs no dense values, or else None."""
        return None

    def _write_packed(self, op: Op, args: Sequence[Any]) -> bool:
        """False if the write needs the dense values."""
        return False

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
                DATA.__set__(self, values)

    def data_ptr(self) -> int:
        raise RuntimeError(NO_MEMORY)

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
            raise BufferError(NO_MEMORY)
        return self.clone().__dlpack__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def dense_values(tensor: Tensor) -> Tensor:
    return tensor.dense() if isinstance(tensor, Dequantizing) else tensor
