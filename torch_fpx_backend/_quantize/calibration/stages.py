"""Calibrates a model a stage at a time: as many layers as there is room for the moments of.

For each stage the model runs from its start, through the layers that are already quantized, and
stops after the stage's last call. That needs no knowledge of its blocks, and stores no activations.
The room is a fixed part of the model's size, so the number of stages does not grow with its depth.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..._base.form import Form
from ..._formats.forms import round_in_form
from ..._formats.rounding import RoundedWeight
from ..._native import core
from ..layer_choice import Choice
from .block_moments import BlockMoments
from .moments import Moments, moment_bytes
from .products import obstacle_to_calibration, products
from .rounder import CalibratedRounder
from .runner import Enough, Runner
from .survey import survey

# Rounds the weight of that attribute, and says why calibration did not.
Round = Callable[[str, Tensor, Form, core.Format], tuple[RoundedWeight, str]]

_PART_OF_MODEL = 1 / 8


class Calibration:
    def __init__(self, runner: Runner, chosen: list[Choice], search: bool) -> None:
        self._runner, self._search = runner, search
        names = {c.layer: c.name for c in chosen if not obstacle_to_calibration(c.layer)}
        found = survey(runner, names)
        self.groups, self._calls = found.groups, found.calls
        self._room = runner.room(_PART_OF_MODEL)

    def steps(
        self, chosen: list[Choice], outputs: dict[nn.Module, BlockMoments]
    ) -> Iterator[tuple[Choice, Round]]:
        """The caller quantizes each layer before it asks for the next."""
        choices = {choice.layer: choice for choice in chosen}
        groups = [[choices.pop(each) for each in group if each in choices] for group in self.groups]
        for choice in choices.values():
            reason = obstacle_to_calibration(choice.layer) or "no batch reaches it"
            yield choice, partial(self._round_plainly, reason)
        for stage in self._stages([group for group in groups if group]):
            rounders = self._collect([group[0] for group in stage])
            for group in stage:
                shared = partial(self._round, rounders.pop(group[0].layer))
                yield from ((each, partial(shared, outputs.get(each.layer))) for each in group)
                del shared

    def _round(
        self,
        rounders: dict[str, CalibratedRounder],
        outputs: BlockMoments | None,
        attribute: str,
        weight: Tensor,
        form: Form,
        format: core.Format,
    ) -> tuple[RoundedWeight, str]:
        rounded, note = rounders[attribute].round(weight, form, format, outputs)
        # Layers that share an input may be on different GPUs.
        device = self._runner.device_of(weight)
        codes, scales = rounded.codes.to(device), rounded.scales.to(device)
        return replace(rounded, codes=codes, scales=scales), note

    def _round_plainly(
        self, reason: str, _: str, weight: Tensor, form: Form, format: core.Format
    ) -> tuple[RoundedWeight, str]:
        weight = weight.to(self._runner.device_of(weight))
        return round_in_form(weight, form, format, self._search), reason

    def _stages(self, groups: list[list[Choice]]) -> list[list[list[Choice]]]:
        stages: list[list[list[Choice]]] = []
        left = 0.0
        for group in groups:
            if (size := sum(map(moment_bytes, group[0].forms.values()))) > left:
                stages.append([])
                left = self._room
            stages[-1].append(group)
            left -= size
        return stages

    def _collect(self, leaders: list[Choice]) -> dict[nn.Module, dict[str, CalibratedRounder]]:
        runner = self._runner
        moments = {
            choice.layer: {
                attribute: Moments(form, runner.device_of(getattr(choice.layer, attribute)))
                for attribute, form in choice.forms.items()
            }
            for choice in leaders
        }
        calls_left = 0

        def watch(layer: nn.Module, args: tuple[Any, ...], _: object) -> None:
            nonlocal calls_left
            for product in products(layer, args):
                moments[layer][product.attribute].add(product)
            calls_left -= 1
            if calls_left == 0:
                raise Enough

        with runner.watching(moments, watch):
            for batch in runner.each_batch("calibrating"):
                if calls_left := sum(self._calls[batch.name][layer] for layer in moments):
                    with suppress(Enough):
                        runner.run(batch)
        return {
            layer: {name: CalibratedRounder(each, self._search) for name, each in own.items()}
            for layer, own in moments.items()
        }
