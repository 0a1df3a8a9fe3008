"""The second moments of a weight's inputs, from which its Hessian follows."""

import torch
from torch import Tensor

from ..._base.form import Form
from .products import Product

_STRIPS = 8  # Only those on and above the diagonal are computed.
_NARROWEST_STRIP = 256
_MOST_TOKENS = 1 << 13  # in float32 at a time
# A few tokens, such as a text's first, have activations that are a thousand times the others'.
# So tokens count alike whatever their norm, and only this much more in proportion to its square.
_BY_NORM = 0.25
_FAINTEST = 0.02  # Below this part of the typical squared norm, a token counts for less.
# Correlations in the batches hold only in part for other data, and less so for few tokens.
_DAMPING, _DAMPING_OF_SCARCITY = 0.25, 1.3  # in units of a typical entry of the diagonal
_OWN_DAMPING = 0.01  # of each entry itself
_LEAST_TYPICAL = 0.125  # of the mean of the diagonal
_FEWEST_TOKENS, _MOST_COLUMNS_A_TOKEN = 32, 16


def matrix_count(form: Form) -> int:
    return form.shape[0] if form.kind == "experts" else 1


def moment_bytes(form: Form) -> int:
    return 4 * matrix_count(form) * form.in_features**2


class Moments:
    """Of each expert, or of a layer's one matrix."""

    def __init__(self, form: Form, device: torch.device) -> None:
        count, size_k = matrix_count(form), form.in_features
        self._sums = torch.zeros(count, size_k, size_k, dtype=torch.float32, device=device)
        self.device, self._tokens = device, [0] * count
        self.fewest_tokens = max(_FEWEST_TOKENS, size_k // _MOST_COLUMNS_A_TOKEN)

    def add(self, product: Product) -> None:
        sums, tokens = self._sums[product.expert], product.tokens
        self._tokens[product.expert] += len(tokens)
        norms = torch.linalg.vector_norm(tokens, dim=1, keepdim=True, dtype=torch.float32).square()
        mean = norms.mean().clamp(min=torch.finfo(torch.float32).tiny)
        typical = torch.maximum(norms.median(), mean * 2.0**-20)
        weights = typical / torch.maximum(norms, typical * _FAINTEST) + typical / mean * _BY_NORM
        factors = (weights.sqrt() * product.shares).to(sums.device)
        width = max(_NARROWEST_STRIP, -(-len(sums) // _STRIPS))
        for some, factor in zip(
            tokens.split(_MOST_TOKENS), factors.split(_MOST_TOKENS), strict=True
        ):
            x = some.to(sums.device) * factor
            for first in range(0, len(sums), width):
                sums[first : first + width, first:].addmm_(x[:, first:][:, :width].T, x[:, first:])

    def well_known(self) -> list[int]:
        """The matrices that saw enough data."""
        totals = self._sums.diagonal(dim1=1, dim2=2).sum(1)
        are_usable = (totals.isfinite() & (totals > 0)).tolist()
        pairs = enumerate(zip(self._tokens, are_usable, strict=True))
        return [index for index, (n, is_usable) in pairs if is_usable and n >= self.fewest_tokens]

    def hessians(self, indices: list[int]) -> Tensor:
        """[indices, K, K]: new, positive definite, and with a diagonal of about 1."""
        hessians = self._sums[indices].triu_()
        hessians += hessians.triu(1).mT
        tokens = hessians.new_tensor([self._tokens[index] for index in indices])[:, None]
        scarcity = (_DAMPING_OF_SCARCITY * hessians.shape[1] + _FEWEST_TOKENS) / tokens
        return damp_(hessians, _DAMPING + scarcity)


def damp_(hessians: Tensor, strength: Tensor | float) -> Tensor:
    """Makes a stack of moments positive definite, with a diagonal of about 1."""
    diagonals = hessians.diagonal(dim1=1, dim2=2)
    hessians /= diagonals.mean(1).clamp(min=torch.finfo(torch.float32).tiny)[:, None, None]
    # The median, as the mean may be that of a few outliers. Channels that were silent in the
    # batches may speak later, so it has a floor. A GPU's median() is not deterministic.
    middle = diagonals.sort(1).values[:, (hessians.shape[1] - 1) // 2, None]
    diagonals *= 1 + _OWN_DAMPING
    diagonals += middle.clamp(min=_LEAST_TYPICAL) * strength
    return hessians
