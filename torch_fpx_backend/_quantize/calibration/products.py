"""Turns a call of a dense layer into the matrix products that it stands for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ..._base.form import Form
from ..._kinds.recognize import forms_of, kind_of

_MOST_PATCHES = 1 << 14  # of one call of a convolution


class Product(NamedTuple):
    attribute: str  # of the weight
    expert: int  # or 0
    tokens: Tensor  # [M, K]
    gradient: Tensor | None  # [M, N]
    shares: Tensor | float = 1.0  # [M, 1]: how much of each token's result reaches the output


def matrices(weight: Tensor, form: Form) -> Tensor:
    """[experts or 1, N, K]"""
    ordered = weight.detach().permute(form.axes)
    return ordered if form.kind == "experts" else ordered.flatten(1)[None]


def obstacle_to_calibration(layer: Any) -> str | None:
    if kind_of(layer) == "embedding":
        return "an embedding has no inputs to weigh"
    if kind_of(layer) == "conv" and (layer.transposed or layer.groups > 1):
        return "it is a transposed or grouped convolution"
    return None


def products(
    layer: Any, args: tuple[Any, ...], gradient: Tensor | None = None
) -> Iterator[Product]:
    """Given the gradient of the layer's output, they have theirs."""
    x = args[0].detach()
    if x.numel() == 0:
        return
    if kind_of(layer) == "experts":
        yield from _of_experts(layer, x, args[1], args[2].detach(), gradient)
    elif kind_of(layer) == "linear":
        rows = None if gradient is None else gradient.reshape(-1, gradient.shape[-1])
        yield Product("weight", 0, x.reshape(-1, x.shape[-1]), rows)
    else:
        yield from _of_convolution(layer, x, gradient)


def _of_experts(
    layer: Any, x: Tensor, index: Tensor, weights: Tensor, gradient: Tensor | None
) -> Iterator[Product]:
    up, down = forms = forms_of(layer)
    experts, pairs = index.flatten().sort(stable=True)
    found, counts = experts.unique_consecutive(return_counts=True)
    for expert, own in zip(found.tolist(), pairs.split(counts.tolist()), strict=True):
        if not 0 <= expert < forms[up].shape[0]:
            continue
        tokens, shares = own // index.shape[1], weights.flatten()[own, None].float()
        gradients: tuple[Tensor | None, ...] = (None, None)
        with torch.set_grad_enabled(gradient is not None):
            first = _project(layer, up, expert, x[tokens]).requires_grad_()
            hidden = layer._apply_gate(first) if layer.has_gate else layer.act_fn(first)
            if gradient is not None:
                out = second = _project(layer, down, expert, hidden)
                if getattr(layer, "has_post_expert_norm", False):
                    out = layer._apply_post_expert_norm(out, torch.full_like(tokens, expert))
                gradients = torch.autograd.grad(out, (first, second), gradient[tokens].to(out))
        yield Product(up, expert, x[tokens], gradients[0], shares)
        yield Product(down, expert, hidden.detach(), gradients[1], shares)


def _project(layer: Any, attribute: str, expert: int, x: Tensor) -> Tensor:
    weight = matrices(getattr(layer, attribute), forms_of(layer)[attribute])[expert].to(x.device)
    bias = getattr(layer, f"{attribute}_bias")[expert].detach() if layer.has_bias else None
    return linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight))


def _of_convolution(conv: Any, x: Tensor, gradient: Tensor | None) -> Iterator[Product]:
    rank = len(conv.kernel_size)
    # A subclass may arrange its input and output itself.
    if x.shape[-1 - rank :][0] != conv.in_channels or x.dim() <= rank:
        return
    if gradient is not None and gradient.shape[-1 - rank :][0] != conv.out_channels:
        return
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = pad(x.reshape(-1, *x.shape[-1 - rank :]), conv._reversed_padding_repeated_twice, mode)
    for axis, size in enumerate(conv.kernel_size):
        if (span := conv.dilation[axis] * (size - 1) + 1) > x.shape[2 + axis]:
            return
        x = x.unfold(2 + axis, span, conv.stride[axis])[..., :: conv.dilation[axis]]
    x = x.movedim(1, 1 + rank)  # [batch, *positions, channels, *kernel]
    places = x.shape[: 1 + rank]
    count = min(places.numel(), _MOST_PATCHES)
    steps = torch.arange(count, device=x.device)
    patches = x[torch.unravel_index(steps * places.numel() // count, places)]
    if gradient is not None:
        gradient = gradient.movedim(-1 - rank, -1).flatten(0, -2)
        gradient = gradient[steps * len(gradient) // count]
    tokens = patches.permute(forms_of(conv)["weight"].axes).flatten(1)
    yield Product("weight", 0, tokens, gradient, (places.numel() / count) ** 0.5)
