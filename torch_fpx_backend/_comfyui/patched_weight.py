"""A packed weight with its patches, as a state dict shows it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import Op, forbid_data_ptr, make_wrapper_subclass
from .._weight.base import NO_MEMORY
from .._weight.views import Viewable, mode_for_view_of


class PatchedWeight(Viewable):
    """It is merged only when read, because ComfyUI takes state dicts for their names and sizes."""

    @staticmethod
    def __new__(cls, weight: Tensor, patched: Callable[[Tensor], Tensor]) -> "PatchedWeight":
        layout = {"dtype": weight.dtype, "device": weight.device}
        self: PatchedWeight = make_wrapper_subclass(cls, weight.shape, **layout)
        forbid_data_ptr(self, NO_MEMORY)
        return self

    def __init__(self, weight: Tensor, patched: Callable[[Tensor], Tensor]) -> None:
        self._weight, self._patched = weight, patched

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._weight.nbytes

    def dense(self) -> Tensor:
        return self._patched(self._weight)

    def _whole(self) -> None:
        return None

    def _run_packed(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is not torch.ops.aten.detach.default:  # which nn.Parameter calls
            return None
        with mode_for_view_of(self):
            return PatchedWeight(self._weight, self._patched)
