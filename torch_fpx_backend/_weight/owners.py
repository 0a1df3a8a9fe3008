"""What a write to a weight goes to."""

import logging
from functools import cache
from typing import Protocol

from torch import Tensor

from .base import dense_values

_log = logging.getLogger("torch_fpx_backend.weight")


class Layer(Protocol):
    """What a write needs of the layer that a weight came from."""

    _was_conv1d: bool
    _is_weight_initialized: bool
    _has_own_forward: bool

    def _check_writable(self, codes: Tensor) -> None: ...
    def _write_weight(self, codes: Tensor, values: Tensor) -> Tensor | None: ...


class NoLayer:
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
