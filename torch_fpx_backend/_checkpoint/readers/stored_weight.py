"""One weight of another tool's file, while it is being read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._formats.casts import describe
from ..conventions import Conventions
from ..schemes import ANY_FP8, Scheme, is_fp8

WIDTHS = range(2, 9)  # of integers


@dataclass
class StoredWeight:
    parts: dict[str, Tensor]  # by the last part of their names; a reader takes what it applies
    size_n: int  # N and K are the model's
    size_k: int
    scheme: Scheme
    conventions: Conventions
    device: torch.device

    def take(self, name: str, *dtypes: torch.dtype) -> Tensor:
        if name not in self.parts:
            raise ValueError(f"the file has no {name} for it")
        tensor = self.parts.pop(name)
        if tensor.dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise ValueError(f"its {name} must be {allowed}, not {describe(tensor)}")
        return tensor.to(self.device)

    def misfit(self, name: str, tensor: Tensor, expected: object) -> ValueError:
        return ValueError(
            f"its {name} has shape {[*tensor.shape]}, "
            f"but the model's N={self.size_n} and K={self.size_k} need {expected}"
        )

    def check_shape(self, name: str, tensor: Tensor, *shape: int) -> None:
        if tensor.shape != shape:
            raise self.misfit(name, tensor, [*shape])

    def take_group_indices(self, *names: str) -> Tensor | None:
        """The group of each column, under the first of these names that the file has."""
        if (name := next(filter(self.parts.__contains__, names), None)) is None:
            if self.scheme.reordered:
                raise ValueError(f"the config reorders its groups, but it has no {names[0]}")
            return None
        indices = self.take(name, torch.int32, torch.int64).long()
        self.check_shape(name, indices, self.size_k)
        return indices

    def unless_in_order(self, name: str, indices: Tensor | None, size: int) -> Tensor | None:
        """Checks those indices, for groups of this size."""
        in_order = torch.arange(self.size_k, device=self.device) // size
        if indices is None or torch.equal(indices, in_order):
            return None
        if indices.min() < 0 or indices.max() > in_order[-1]:
            raise ValueError(f"its {name} must lie between 0 and {int(in_order[-1])}")
        return indices

    def crop(self, codes: Tensor) -> Tensor:
        """Drops the padding. Where that is not zero, the file is of a larger layer."""
        if codes[self.size_n :].any() or codes[:, self.size_k :].any():
            raise ValueError(
                f"it has weights beyond the model's N={self.size_n} and K={self.size_k}"
            )
        return codes[: self.size_n, : self.size_k]

    def check_element(self, element: str) -> None:
        stated = self.scheme.element
        if stated not in (None, element) and not (stated == ANY_FP8 and is_fp8(element)):
            raise ValueError(f"the config says {stated}, but it is stored as {element}")

    def check_producer(self, what: str, *producers: str) -> None:
        if self.conventions.producer not in (None, *producers):
            raise ValueError(
                f"it is {what} as {' or '.join(producers)} stores it, "
                f"but the producer is {self.conventions.producer}"
            )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
