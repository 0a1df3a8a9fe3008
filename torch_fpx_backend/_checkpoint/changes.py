"""Collects what a load will change, and makes the changes once nothing can be refused."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .._base.interrupts import run_to_the_end
from .._formats.casts import check_device, describe
from .._formats.packed_weight import PackedWeight
from .._kinds.recognize import forms_of, obstacle_to_take_over, take_over
from .._layer.holder import Holder, as_parameters
from .._ops import DTYPE_NAMES
from .._quantize.parents import update_parents
from .contents import attribute_of, owner_of
from .module_state import ModuleState
from .places import Place, Places, check_plain, identity, overwrite


class Changes:
    def __init__(self, device_for_meta: torch.device, module_state: ModuleState) -> None:
        self.module_state = module_state
        self._device_for_meta = device_for_meta
        self._weights: dict[nn.Module, dict[str, PackedWeight]] = {}
        self._dense: dict[Holder, dict[str, Tensor]] = {}  # of layers that are quantized now
        self._shared: dict[tuple[int, int], PackedWeight] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._replacements: list[tuple[Place, Tensor]] = []
        self._made: dict[object, tuple[Tensor, Tensor]] = {}

    def device_of(self, place: Place) -> torch.device:
        if not place.tensor.is_meta:
            return place.tensor.device
        if hasattr(place.module, "_hf_hook"):
            raise ValueError("the model is offloaded, and its hooks would undo the load")
        return self._device_for_meta

    def set_weight(self, place: Place, weight: PackedWeight, is_mapped: bool) -> None:
        if is_mapped:
            codes, scales = (self._copy(part, part.dtype, place) for part in weight[:2])
            own = as_parameters(weight._replace(codes=codes, scales=scales))
            shared = self._shared.setdefault((id(codes), id(scales)), own)
            weight = weight._replace(codes=shared.codes, scales=shared.scales)
        first = self._weights.setdefault(place.module, {}).setdefault(place.attribute, weight)
        if first is not weight and not (
            first.format == weight.format
            and torch.equal(first.codes, weight.codes)
            and torch.equal(first.scales, weight.scales)
        ):
            raise ValueError(
                "the model has this layer under two names, and the file has two weights"
            )

    def weights_for(self, module: nn.Module) -> dict[str, PackedWeight]:
        return self._weights.get(module, {})

    def has_weight_for(self, place: Place) -> bool:
        return place.attribute in self.weights_for(place.module)

    def set_tensor(self, name: str, places: list[Place], values: Tensor) -> None:
        """The places hold one tensor, and will again."""
        old = places[0].tensor
        check_plain(name, old)
        layers = [p.module for p in places if p.is_quantized and isinstance(p.module, Holder)]
        if any(layer._obstacle_to_dense() for layer in layers):
            raise ValueError(f"{name} is not quantized, and its layer cannot become an nn.Linear")
        is_castable = values.is_floating_point() == old.is_floating_point() and (
            values.is_complex() == old.is_complex() and values.dtype != torch.float4_e2m1fn_x2
        )
        if values.shape != old.shape or not is_castable:
            raise ValueError(f"{name} is {describe(values)}, but the model's is {describe(old)}")
        is_expanded = any(
            n > 1 and step == 0 for n, step in zip(old.shape, old.stride(), strict=True)
        )
        if old.is_meta or is_expanded or places[0].is_quantized:
            new = self._copy(values, old.dtype, places[0])
            if isinstance(old, nn.Parameter) or places[0].is_quantized:
                new = self._parameter(new, old.requires_grad)
            for place in places:
                if place.is_quantized and isinstance(place.module, Holder):
                    self._dense.setdefault(place.module, {})[place.attribute] = new
                else:
                    self._replacements.append((place, new))
        else:
            self._copies.append((old, values))

    def adopt(self, values: Tensor) -> None:
        """These are no view of the file, so set_tensor need not copy them."""
        self._made[identity(values), values.dtype, values.device] = values, values

    def _copy(self, values: Tensor, dtype: torch.dtype, place: Place) -> Tensor:
        """One copy however often it is asked for, so that what the file ties stays tied."""
        key = (identity(values), dtype, self.device_of(place))
        if key not in self._made:
            self._made[key] = values, values.to(key[2], dtype, copy=True)
        return self._made[key][1]

    def _parameter(self, values: Tensor, requires_grad: bool) -> Tensor:
        if id(values) not in self._made:
            self._made[id(values)] = values, nn.Parameter(values, requires_grad)
        return self._made[id(values)][1]

    def apply(self, model: nn.Module) -> None:
        """After an error or an interrupt, the model is wholly as it was or wholly changed."""
        begun: list[bool] = []
        steps: list[Callable[[], object]] = [
            partial(begun.append, True),
            *(partial(take_over, *each) for each in self._weights.items()),
            *(partial(_make_dense, *each) for each in self._dense.items()),
            *(partial(setattr, to.module, to.attribute, new) for to, new in self._replacements),
            *(partial(overwrite, *each) for each in self._copies),
            partial(update_parents, model),
            self.module_state.finish,
        ]
        try:
            self.module_state.load()
            run_to_the_end(steps)
        except BaseException:
            if not begun:
                self.module_state.undo()
            raise


def _misplaced(module: nn.Module, wanted: str) -> ValueError:
    return ValueError(
        f"the file has it quantized, but it is a {type(module).__name__}, not {wanted}"
    )


def weight_place(key: str, places: Places, changes: Changes) -> Place:
    module, place = places.modules[owner_of(key)], places.tensors.get(key)
    form = forms_of(module).get(attribute_of(key))
    if place is None or form is None:
        raise _misplaced(module, "a linear layer, an embedding, a convolution or experts")
    check_plain(place.attribute, place.tensor)
    shape = place.tensor.shape
    if place.tensor.dtype not in DTYPE_NAMES or len(shape) != len(form.axes) or 0 in shape:
        raise ValueError(
            "the model's weight must be a matrix of float16, bfloat16 or float32, "
            f"not {place.tensor.dtype} of shape {[*shape]}"
        )
    check_device("it is", changes.device_of(place))
    if not isinstance(module, Holder) and (obstacle := obstacle_to_take_over(module)):
        raise ValueError(obstacle)
    return place


def _make_dense(layer: nn.Module, weights: dict[str, Tensor]) -> None:
    if isinstance(layer, Holder):  # It is not, if this is repeated after an interrupt.
        layer._give_up(weights)
