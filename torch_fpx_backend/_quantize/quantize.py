"""Quantizes the layers of a model, in place."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.form import Form, layer_name
from .._base.interrupts import INTERRUPTS, run_to_the_end
from .._base.messages import check_flag, shown_name
from .._formats.casts import check_device
from .._formats.forms import empty_weight, round_in_form
from .._formats.groups import with_group_size
from .._formats.packed_weight import PackedWeight
from .._formats.rounding import RoundedWeight, largest_magnitude
from .._kinds.recognize import forms_of, kind_of, take_over
from .._layer.holder import Holder, as_parameters
from .._native import DEFAULT_FORMAT, core
from .calibration.allocation import allocate, check_bits
from .calibration.batches import read_batches
from .calibration.block_moments import BlockMoments
from .calibration.runner import Runner
from .calibration.stages import Calibration, Round
from .include import DEFAULT_KINDS, formats_by_kind, kinds_with_own_format
from .layer_choice import Choice, check_model, choose_layers, weight_key
from .parents import update_parents
from .report import QuantizedLayer, Report

_log = logging.getLogger("torch_fpx_backend.weight")

Filter = Callable[[nn.Module, str], bool]
Steps = Callable[[list[Choice]], Iterable[tuple[Choice, Round]]]  # in the order of the work


def quantize_(
    model: nn.Module,
    format: str | None = None,
    filter_fn: Filter | None = None,
    group_size: int | None = None,
    search: bool = False,
    include: Iterable[str] = DEFAULT_KINDS,
    *,
    calibration: Iterable[Any] | None = None,
    bits: float | None = None,
) -> Report:
    """Pack the weights of the model's layers in place, and return a printable report.

    Each layer is quantized on its own device, and its old weight is freed before the next.
    Ctrl-C therefore takes effect after the last layer, unless it is pressed twice. A model on
    the meta device gets empty packed weights, and the report gives its size.

    Args:
        format: such as "fp6_e2m3", "fp8_e4m3", "nvfp4", "mxfp4" or "int4". The default is
            "fp6_e2m3".
        filter_fn: gets each layer and its name, and returns whether to quantize it. A layer of any
            kind has `in_features` and `out_features`.
        group_size: 16, 32, 64 or 128 weights that share a scale. None is the format's own choice.
        search: try several scales for each group and keep the one with the least error.
        include: some of "linear", "experts", "embedding" and "conv". A kind may name a format of
            its own, as in "embedding=int8". Otherwise embeddings that are quantized along with
            other kinds keep at least 6 bits.
        calibration: batches like those that the model will see. Each is what `model()` takes: a
            tensor, a tuple or a dict. Weights are then rounded so that the outputs change least.
            If the model is on the CPU and the batches are on a GPU, the work is done there.
        bits: in place of `format`, the most that the quantized weights may take on average, with
            their scales and padding. Sensitive layers get wider formats. It needs `calibration`.

    Raises:
        ValueError: for a bad argument, weight or batch. No layer has then been changed.
    """
    if bits is not None:
        check_bits(bits, format, group_size, calibration)
    format = DEFAULT_FORMAT if format is None else format
    target = with_group_size(format, group_size).name if bits is None else f"{bits:g} bits a weight"
    formats = formats_by_kind(include, format, group_size)
    check_model(model, "quantize")
    check_flag("search", search)
    if filter_fn is not None and not callable(filter_fn):
        raise ValueError(f"filter_fn must be a function of (module, name), not {filter_fn!r}")

    def veto(layer: nn.Module, name: str) -> str | None:
        return (
            None if filter_fn is None or _ask(filter_fn, layer, name) else "filter_fn left it out"
        )

    chosen, skipped = choose_layers(model, formats, veto)
    # An offloaded model's weights are on the meta device too, but its hooks would bring them back.
    is_meta = all(each.is_meta for each in model.parameters()) and not any(
        hasattr(module, "_hf_hook") for module in model.modules()
    )

    if is_meta and calibration is not None:
        raise ValueError("a model on the meta device has no weights to calibrate")
    for choice in () if is_meta else chosen:
        for name in choice.forms:
            check_weight(weight_key(choice.name, name), getattr(choice.layer, name).detach())
    with ExitStack() as stack:
        # Tensors made in inference mode could never take part in a backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        steps: Steps = partial(_plain_steps, search=search)
        if calibration is not None:
            runner = Runner(model, read_batches(calibration))
            stack.enter_context(runner.prepared(chosen))
            calibrated = Calibration(runner, chosen, search)
            outputs: dict[nn.Module, BlockMoments] = {}
            if bits is not None:
                fixed = kinds_with_own_format(include)
                chosen, outputs = allocate(runner, chosen, calibrated.groups, bits, fixed)
            steps = partial(calibrated.steps, outputs=outputs)
        quantized = _quantize_all(model, chosen, steps, f"quantizing to {target}")
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers())) if is_meta else None
    return Report(target, tuple(quantized), tuple(skipped), size)


def _quantize_all(
    model: nn.Module, chosen: list[Choice], steps: Steps, title: str
) -> list[QuantizedLayer]:
    records: dict[Choice, list[QuantizedLayer]] = {}

    def quantize_the_rest() -> None:
        rest = [choice for choice in chosen if not isinstance(choice.layer, Holder)]
        for choice, round in tqdm(steps(rest), title, len(rest), False, unit="layer", delay=1):
            records[choice] = _quantize_layers(choice, round)
            del round  # It may hold a Hessian.

    try:
        quantize_the_rest()
    except INTERRUPTS:
        # The old weights are freed as it goes, so the only whole state left is the new one.
        if any(isinstance(choice.layer, Holder) for choice in chosen):
            _log.warning("finishing quantize_, so that the model is whole. Ctrl-C again stops it")
            quantize_the_rest()
        raise
    finally:
        run_to_the_end([partial(update_parents, model)])
    return [record for choice in chosen for record in records[choice]]


def _plain_steps(chosen: list[Choice], search: bool) -> Iterable[tuple[Choice, Round]]:
    def round(_: str, weight: Tensor, form: Form, format: core.Format) -> tuple[RoundedWeight, str]:
        return round_in_form(weight, form, format, search), ""

    return [(choice, round) for choice in chosen]


def _ask(filter_fn: Filter, layer: nn.Module, name: str) -> bool:
    """A filter that was written for linear layers may read whatever they have."""
    kind, own = kind_of(layer), vars(layer)
    if kind == "linear":
        return filter_fn(layer, name)
    attribute, form = next(iter(forms_of(layer).items()), ("", None))
    if form is None or len(form.shape) != len(form.axes):
        return True  # It has no weight that we could pack, and is left for that.
    own.setdefault("in_features", form.in_features)
    own.setdefault("out_features", form.out_features)
    lent: dict[str, Tensor | None] = {"bias": None}
    if kind == "experts":
        shape, dtype = (form.out_features, form.in_features), getattr(layer, attribute).dtype
        lent["weight"] = torch.empty(shape, dtype=dtype, device="meta")
        if not isinstance(layer, Holder):
            lent["weight"] = getattr(layer, attribute).permute(form.axes)[0]
    lent = {key: value for key, value in lent.items() if not hasattr(layer, key)}
    own.update(lent)
    try:
        return filter_fn(layer, name)
    finally:
        for key in lent:
            del own[key]


def check_weight(key: str, weight: Tensor) -> None:
    described = f"the weight of {shown_name(layer_name(key))}"
    if weight.is_meta:
        raise ValueError(f"{described} is on the meta device; quantize before offloading")
    check_device(f"{described} is", weight.device)
    if not largest_magnitude(weight).isfinite():
        raise ValueError(f"{described} holds NaN or Inf")


def _quantize_layers(choice: Choice, round: Round) -> list[QuantizedLayer]:
    format, packed, records = choice.format, {}, []
    for attribute, form in choice.forms.items():
        weight = getattr(choice.layer, attribute).detach()
        if weight.is_meta:
            rounded = RoundedWeight(*empty_weight(form, format.name)[:2], math.nan, math.nan)
            note = ""
        else:
            rounded, note = round(attribute, weight, form, format)
        parts = (rounded.codes, rounded.scales, format.name, form.in_features)
        packed[attribute] = as_parameters(PackedWeight(*parts))
        records += [
            replace(describe_rounding(choice, name, attribute, weight, rounded), note=note)
            for name in choice.layers
        ]
    run_to_the_end([partial(take_over, layer, packed) for layer in choice.layers.values()])
    return records


def describe_rounding(
    choice: Choice, name: str, attribute: str, weight: Tensor, rounded: RoundedWeight
) -> QuantizedLayer:
    form: Form = choice.forms[attribute]
    sizes = (weight.nbytes, rounded.codes.nbytes + rounded.scales.nbytes)
    return QuantizedLayer(
        layer_name(weight_key(name, attribute)),
        form.ordered_shape if form.kind == "linear" else form.shape,
        *(sizes if name == choice.name else (0, 0)),
        rounded.squared_error,
        rounded.squared_norm,
        str(kind_of(choice.layers[name])),
        choice.format.name,
    )
