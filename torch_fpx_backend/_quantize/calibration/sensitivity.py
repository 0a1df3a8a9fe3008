"""Measures how much an error in each weight would change the model's output.

A backward pass from random signs on the output gives the diagonal of each weight's Fisher
information, which is kept as a product of a factor for each row and one for each column. The same
gradients tell how the errors of different rows add up.
"""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.form import Form
from ..._formats.group_scales import nearest_by_importance
from ..._formats.rounding import largest_magnitude, split_into_groups
from ..._formats.scale_rules import SMALLEST_SCALE
from ..._kinds.recognize import forms_of
from ..._native import core
from ..._torch_private import tree_leaves
from .block_moments import BlockMoments, row_steps, widest_block
from .moments import matrix_count
from .products import Product, matrices, products
from .runner import Runner, refusing

_MOST_BATCHES = 32
_PART_OF_MODEL = 1 / 4  # for the moments
_NARROWER = 4  # are the blocks of the inputs, which serve only for an estimate
_TYPICAL_GROUP = 32
_SAMPLED_ROWS = 48
_BATCH_ROWS = 4096


class Sensitivity:
    def __init__(self, form: Form, widest: int, device: torch.device) -> None:
        self.form = form
        zeros = partial(torch.zeros, matrix_count(form), dtype=torch.float64, device=device)
        self._rows, self._columns = zeros(form.out_features), zeros(form.in_features)
        self._inputs = BlockMoments(form.in_features, widest // _NARROWER, device)
        # Experts have too many rows, and too few tokens for each.
        is_whole = form.kind != "experts"
        self.outputs = BlockMoments(form.out_features, widest, device) if is_whole else None

    def add(self, product: Product) -> None:
        assert product.gradient is not None
        inputs = (product.tokens.float() * product.shares).to(self._rows.device)
        gradients = product.gradient.to(self._rows.device, torch.float32)
        self._inputs.add(inputs)
        if self.outputs:
            self.outputs.add(gradients)
        inputs, gradients = inputs.square_(), gradients.square()
        for sums, own, other in (self._rows, gradients, inputs), (self._columns, inputs, gradients):
            sums[product.expert] += (own * other.sum(1, keepdim=True)).sum(0)

    @property
    def is_known(self) -> bool:
        return bool(0 < self._rows.sum() < torch.inf)

    def losses(self, weight: Tensor, formats: Iterable[core.Format]) -> list[float]:
        """What each format would cost, from rows that are sampled in proportion to their part."""
        stack, device = matrices(weight, self.form), self._rows.device
        peak = largest_magnitude(stack).clamp(min=SMALLEST_SCALE).to(device)
        row_costs, columns = self._after_feedback(stack, peak)
        norms = torch.cat(
            [
                (some.to(device).float() / peak).square_().mul_(own).sum(1)
                for matrix, own in zip(stack, columns, strict=True)
                for some in matrix.split(_BATCH_ROWS)
            ]
        ).view(stack.shape[:2])
        parts = (row_costs * norms).flatten().cumsum(0)
        points = (torch.arange(_SAMPLED_ROWS).to(parts) + 0.5) * (parts[-1] / _SAMPLED_ROWS)
        experts, rows = torch.unravel_index(torch.searchsorted(parts, points), norms.shape)
        sample = stack[experts.to(stack.device), rows.to(stack.device)].to(device).float() / peak
        importance = (columns[experts] / norms[experts, rows, None]).nan_to_num(0, 0)
        errors = []
        for format in formats:
            size = format.group_size or sample.shape[1]
            groups, weights = (split_into_groups(each, size) for each in (sample, importance))
            changes = nearest_by_importance(groups, weights, format) - groups
            errors.append((changes.square_() * weights).sum())
        unit = parts[-1] / _SAMPLED_ROWS * peak.double() ** 2
        losses: list[float] = (torch.stack(errors) * unit).tolist()
        return losses

    def _after_feedback(self, stack: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
        """The factors of the rows and columns. Feedback helps some layers far more than others."""
        rows = self._rows
        if self.outputs:
            batches = (some.to(peak) for some in stack[0].split(_BATCH_ROWS))
            steps = torch.cat([row_steps(some, _TYPICAL_GROUP, peak) for some in batches])
            rows = rows * self.outputs.parts_left(steps)
        columns = (self._columns / self._columns.sum(1, keepdim=True)).nan_to_num().float()
        return rows, columns * self._inputs.parts_left(peak.new_ones(stack.shape[2]))


def measure(runner: Runner, layers: list[nn.Module]) -> dict[nn.Module, dict[str, Sensitivity]]:
    """By layer and attribute."""
    forms = [form for layer in layers for form in forms_of(layer).values()]
    channels = sum(form.in_features / _NARROWER for form in forms)
    channels += sum(form.out_features for form in forms if form.kind != "experts")
    widest = widest_block(channels, runner.room(_PART_OF_MODEL))
    found = {
        layer: {
            attribute: Sensitivity(form, widest, runner.device_of(getattr(layer, attribute)))
            for attribute, form in forms_of(layer).items()
        }
        for layer in layers
    }
    # Every layer's output depends on it, so its gradient passes them all, and touches no `.grad`.
    anchor = torch.zeros((), device="cpu", requires_grad=True)
    last: nn.Module | None = None

    def add(layer: nn.Module, args: tuple[Any, ...], gradient: Tensor) -> None:
        with torch.autocast(gradient.device.type, enabled=False):
            for product in products(layer, args, gradient):
                found[layer][product.attribute].add(product)

    def watch(layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        nonlocal last
        if torch.is_grad_enabled():
            last = layer
            output = output + anchor
            output.register_hook(partial(add, layer, tuple(map(_detached, args))))
        return output

    # Autograd would keep every dense weight on the GPU.
    saving = torch.autograd.graph.save_on_cpu() if runner.host else nullcontext()
    with runner.differentiable(), runner.watching(layers, watch), torch.enable_grad(), saving:
        for seed, batch in enumerate(runner.each_batch("measuring sensitivity", _MOST_BATCHES)):
            with refusing(f"bits= needs the gradient of the model's output for {batch.name}"):
                output, are_logits = _output(runner.run(batch))
                # A head's rows are independent but for noise, which feedback would only spread.
                for each in found[last].values() if are_logits and last is not None else ():
                    if each.form.out_features >= output.shape[-1]:
                        each.outputs = None
                direction = _direction(output, are_logits, seed)
                torch.autograd.grad(output, anchor, direction)
    return found


def _detached(argument: object) -> object:
    return argument.detach() if isinstance(argument, Tensor) else argument


def _output(result: Any) -> tuple[Tensor, bool]:
    """The one whose change counts, and whether it is `logits`."""
    fields = vars(result) if is_dataclass(result) and not isinstance(result, Mapping) else result
    logits = fields.get("logits") if isinstance(fields, Mapping) else None
    leaves = (each for each in tree_leaves((logits, fields)) if isinstance(each, Tensor))
    if (output := next((each for each in leaves if each.requires_grad), None)) is None:
        raise TypeError("it returns no tensor that has one")
    return output, output is logits


def _direction(output: Tensor, are_logits: bool, seed: int) -> Tensor:
    """A random one, whose covariance is the Hessian of the distance from this output.

    The distance is the KL divergence for logits, and the squared error for any other output.
    """
    generator = torch.Generator(output.device).manual_seed(seed)
    signs = torch.empty_like(output).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
    if not are_logits or output.shape[-1] == 1:
        return signs
    probabilities = output.detach().softmax(-1, dtype=torch.float32)
    direction = probabilities.sqrt().mul_(signs)
    direction.addcmul_(probabilities, direction.sum(-1, keepdim=True), value=-1)
    return direction.to(output.dtype)
