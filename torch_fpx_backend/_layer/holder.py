"""What every module with packed weights has in common, whatever it computes with them."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .. import _ops
from .._base.description import Description, module_text
from .._base.form import Form, layer_name, part_name, part_names
from .._base.messages import shown_name
from .._formats.forms import as_weight
from .._formats.packed_bytes import Clearing, PackedBytes, guarded, replacement, unguarded
from .._formats.packed_weight import PackedWeight
from .._native import core
from .._torch_private import never_traced
from .._weight import FpxWeight, dense_values
from . import state_dict as _state_dict
from .identity import Tie, become

_log = logging.getLogger("torch_fpx_backend.weight")


class Holder(nn.Module):
    """A module whose weights are packed.

    Each weight is replaced by two integer parameters (see `part_names`): accelerate leaves buffers
    on the GPU, and .half() would round floats. Its own name then gives an FpxWeight.
    """

    _attributes: ClassVar[tuple[str, ...]] = ("weight",)
    _forms: Mapping[str, Form]  # by attribute
    format: str  # of the first weight
    _other_formats: Mapping[str, str] = MappingProxyType({})  # by attribute, where they differ
    _dtype: torch.dtype
    _was_conv1d = False
    _is_weight_initialized = True
    _has_own_forward = False  # whether code that is not ours computes with the weight
    _was_trained = False
    _tie: Tie | None = None

    def _dense_class(self) -> type[nn.Module]:
        raise NotImplementedError

    @staticmethod
    def _hold(
        layer: nn.Module,
        kind: type["Holder"],
        weights: Mapping[str, PackedWeight],
        dtype: torch.dtype | None,
        **attributes: Any,
    ) -> None:
        """Gives a dense or quantized layer these weights. Parameters among them stay shared."""
        old = getattr(layer, next(iter(weights)))
        parameters: dict[str, Any] = {
            k: v for k, v in layer._parameters.items() if k not in weights
        }
        for name, weight in weights.items():
            parameters |= zip(part_names(name), as_parameters(weight)[:2], strict=True)
        formats = layer._formats() if isinstance(layer, Holder) else {}
        formats |= {name: weight.format for name, weight in weights.items()}
        format = formats[kind._attributes[0]]
        if others := {name: each for name, each in formats.items() if each != format}:
            attributes["_other_formats"] = others
        become(
            layer,
            type(layer) if isinstance(layer, Holder) else kind,
            parameters,
            _is_weight_initialized=getattr(old, "_is_hf_initialized", False),
            _was_trained=layer._wants_grad() if isinstance(layer, Holder) else old.requires_grad,
            format=format,
            _dtype=dtype or old.dtype,
            _layout_version=core.LAYOUT_VERSION,
            **attributes,
        )
        assert isinstance(layer, Holder)
        layer._guard_packed_bytes()

    @classmethod
    def _take_weights(
        cls, layer: nn.Module, weights: Mapping[str, PackedWeight], dtype: torch.dtype | None = None
    ) -> None:
        """Calls _hold, with the class and the attributes that this kind of layer needs."""
        raise NotImplementedError

    def _set_weights(self, weights: Mapping[str, PackedWeight], dtype: torch.dtype) -> None:
        """For the layers that are tied to it too."""
        layers = self._sharers()
        shared = {name: as_parameters(weight) for name, weight in weights.items()}
        for layer in layers:
            layer._take_weights(layer, shared, dtype)
        note_ties(layers)

    def _give_up(self, weights: Mapping[str, Tensor]) -> None:
        """Undoes _hold. The weights that are not given keep their values."""
        dense = {}
        for name in self._attributes:
            dense[name] = weights.get(name)
            if name not in weights:
                dense[name] = self._dense_parameter(name, self._wants_grad())
                vars(self._codes(name))["_successor"] = dense[name]
        packed = {*self._packed_names()}
        others = {name: each for name, each in self._parameters.items() if name not in packed}
        # What is left of a hook that was removed.
        if getattr(vars(self).get("forward"), "__func__", None) is type(self).forward:
            del self.forward
        become(self, self._dense_class(), dense | others)

    def _packed_names(self) -> list[str]:
        return [part for name in self._attributes for part in part_names(name)]

    def _codes(self, attribute: str | None = None) -> Tensor:
        """By default those of the first weight, which tell where the layer is."""
        codes: Tensor = getattr(self, part_name(attribute or self._attributes[0], "codes"))
        return codes

    def _format_of(self, attribute: str) -> str:
        return self._other_formats.get(attribute, self.format)

    def _formats(self) -> dict[str, str]:
        return {name: self._format_of(name) for name in self._attributes}

    def _packed(self, attribute: str) -> PackedWeight:
        codes, scales = (getattr(self, part) for part in part_names(attribute))
        size_k = self._forms[attribute].in_features
        return PackedWeight(codes, scales, self._format_of(attribute), size_k)

    def _weight(self, attribute: str) -> FpxWeight:
        """It has the dense weight's shape and dtype, and no memory of its own."""
        form = self._forms[attribute]
        more = () if form.is_matrix else ((form.kind, form.shape, form.axes),)
        weight = FpxWeight(*self._packed(attribute), self._logical_dtype(), *more)
        if not torch.compiler.is_compiling():
            weight._layer = self
        return weight

    def _values(self, attribute: str, dtype: torch.dtype | None = None) -> Tensor:
        matrix = _ops.dequantize(*self._packed(attribute), dtype or self._logical_dtype())
        return as_weight(matrix, self._forms[attribute]).contiguous()

    def _dense_parameter(self, attribute: str, requires_grad: bool) -> nn.Parameter:
        """The weight as the dense class keeps it."""
        with torch.inference_mode(False):
            return nn.Parameter(self._values(attribute), requires_grad)

    def _logical_dtype(self) -> torch.dtype:
        # A loop that casts a model's parameters one by one reaches the bias alone.
        bias = self._parameters.get("bias")
        return bias.dtype if bias is not None and bias.dtype in _ops.DTYPE_NAMES else self._dtype

    def _sharers(self) -> list["Holder"]:
        """This layer, and those that have the same packed weight."""
        others = (each for each in self._tie.layers if each is not self) if self._tie else ()
        return [self, *(each for each in others if each._parameters.get("codes") is self._codes())]

    def _wants_grad(self) -> bool:
        """Whether a dense weight in its place would be trained."""
        return getattr(self._codes(), "_wants_grad", self._was_trained)

    def _is_split(self) -> bool:
        return hasattr(self._codes(), "device_mesh")

    def _is_resident(self) -> bool:
        """False if it is split, or if an offloading hook holds on to its parameters."""
        offloader = getattr(self, "_diffusers_hook", None)
        return not (
            self._codes().is_meta
            or self._is_split()
            or getattr(getattr(self, "_hf_hook", None), "offload", False)
            or (offloader and offloader.get_hook("group_offloading"))
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._attributes:
            self._assign_weight(name, value)
        else:
            super().__setattr__(name, value)

    @never_traced  # type: ignore[untyped-decorator]
    def _assign_weight(self, attribute: str, value: Any) -> None:
        codes = self._codes(attribute)
        owner = value._layer if isinstance(value, FpxWeight) else None
        # PEFT gives a layer its own weight back when it unloads an adapter, and transformers ties
        # a head again. Offloading may have given each of two tied layers its own empty codes.
        is_tied = isinstance(owner, Holder) and self._tie is not None and owner._tie is self._tie
        if isinstance(value, FpxWeight) and (value.codes is codes or (is_tied and codes.is_meta)):
            return
        if not isinstance(value, nn.Parameter | FpxWeight):
            raise TypeError(f"a layer's weight must be an nn.Parameter, not {type(value).__name__}")
        self._check_writable(codes)
        if not isinstance(value, FpxWeight):
            values = dense_values(value)
            weight = value if values is value else nn.Parameter(values.clone(), False)
            self._turn_dense(codes, weight, [self])
        elif isinstance(owner, Holder) and owner._attribute_of(value.codes):
            # Tied layers share one dense parameter, so that a write reaches both.
            owner._check_writable(value.codes)
            self._turn_dense(
                codes, tied := nn.Parameter(value.dense(), owner._wants_grad()), [self]
            )
            owner._turn_dense(value.codes, tied)
            vars(value.codes)["_successor"] = tied
        elif (successor := value._successor()) is not None:
            self._turn_dense(codes, successor, [self])
        else:
            self._write_weight(codes, value)

    def _attribute_of(self, codes: Tensor) -> str:
        """Empty if the layer no longer has these codes."""
        return next((name for name in self._attributes if self._codes(name) is codes), "")

    def _check_writable(self, codes: Tensor) -> None:
        if not self._attribute_of(codes):
            raise RuntimeError("the layer has had another weight since this one was taken from it")
        if not all(layer._is_resident() for layer in self._sharers()):
            raise RuntimeError(
                "a quantized weight is read-only while it is offloaded, split or on the meta "
                "device. Change it before that"
            )

    def _write_weight(self, codes: Tensor, values: Tensor) -> Tensor | None:
        """Returns the layer's dense weight, or None if the values can stay packed."""
        attribute = self._attribute_of(codes)
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(values, FpxWeight) and self._can_take(attribute, values):
                if values.codes is not codes:
                    parts = (values.codes.detach(), values.scales.detach())
                    new = PackedWeight(*parts, values.format, values.depth)
                    self._set_weights({attribute: new}, values.dtype)
                return None
            values = dense_values(values)
            if self._holds(attribute, values):
                for packed in map(self.get_parameter, part_names(attribute)):
                    packed.data = packed.to(values.device)
                for layer in self._sharers():
                    layer._dtype = values.dtype
                return None
            weight = nn.Parameter(
                values.clone() if values.is_inference() else values,
                self._wants_grad() and values.is_floating_point(),
            )
        self._turn_dense(codes, weight)
        return weight

    def _can_take(self, attribute: str, packed: FpxWeight) -> bool:
        own = self._weight(attribute)
        fits = (packed.shape, packed.form) == (own.shape, own.form)
        return fits and packed._successor() is None

    def _holds(self, attribute: str, values: Tensor) -> bool:
        if values.is_meta or values.dtype not in _ops.DTYPE_NAMES:
            return False
        return torch.equal(self._values(attribute).to(values), values)

    def _obstacle_to_dense(self) -> str | None:
        """Why a write cannot make the layer dense, if it cannot."""
        return None

    def _turn_dense(
        self, codes: Tensor, weight: Tensor, layers: list["Holder"] | None = None
    ) -> None:
        """By default for all layers that share the weight."""
        attribute, layers = self._attribute_of(codes), layers or self._sharers()
        if obstacle := next(filter(None, (each._obstacle_to_dense() for each in layers)), None):
            raise RuntimeError(obstacle)
        _log.warning(
            "the weight of a %s %s layer was written to, so the layer is no longer quantized. "
            "Call quantize_ again to round the new values",
            "x".join(map(str, self._forms[attribute].shape)),
            self._format_of(attribute),
        )
        for layer in layers:
            layer._give_up({attribute: weight})

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, replacement(self._parameters.get(name), param))
        self._guard_packed_bytes()

    def _guard_packed_bytes(self) -> None:
        for name in self._attributes:
            # Integer codes have their sign bits inverted, and only int8 has no scales among them.
            clearing = Clearing(0x80 if self._format_of(name) == "int8" else 0)
            for parameter in map(self._parameters.get, part_names(name)):
                if parameter is not None and isinstance(packed := guarded(parameter), PackedBytes):
                    packed._clearing = clearing

    def extra_repr(self) -> str:
        formats = "/".join(dict.fromkeys(self._formats().values()))
        return f"{super().extra_repr()}, format={formats}".removeprefix(", ")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = fn(self._codes().new_empty(0, dtype=self._dtype))

        def keep_integers(tensor: Tensor) -> Tensor:
            # Module.type() casts every tensor.
            if tensor.is_floating_point() or fn(tensor.new_empty(0)).dtype == tensor.dtype:
                return fn(tensor)
            return tensor.to(probe.device)

        def keep_mode(tensor: Tensor) -> Tensor:
            # Offload hooks move layers in inference mode, which would spoil them for use outside.
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                return keep_integers(tensor)

        super()._apply(keep_mode, recurse)
        self._guard_packed_bytes()
        self._dtype = probe.dtype
        return self

    def _description(self, attribute: str) -> Description:
        return Description.of(self._format_of(attribute), self._forms[attribute])

    def get_extra_state(self) -> Tensor:
        descriptions = {name: self._description(name) for name in self._attributes}
        return _state_dict.encode(module_text(descriptions))

    @property
    def _extra_state(self) -> Tensor:
        """Some hosts read each key of a state dict as an attribute."""
        return self.get_extra_state()

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing to set: it was read before any tensor was copied."""

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        stored = _state_dict.find_descriptions(state_dict, prefix, self._attributes)
        if f"{prefix}weight" in state_dict and prefix.endswith("base_layer."):
            # PEFT stores an adapted head's own weight too, as it may have been resized or trained.
            weight = self._weight("weight")
            weight.data = state_dict.pop(f"{prefix}weight").to(weight, copy=True)
            if not isinstance(self, Holder):
                state_dict[f"{prefix}weight"] = self.weight
            return nn.Module._load_from_state_dict(
                self, state_dict, prefix, local_metadata, *args, **kwargs
            )
        if any(prefix + attribute in state_dict for attribute in self._attributes):
            name = shown_name(prefix.rstrip("."))
            raise ValueError(f"{name} is quantized; load unquantized weights before quantize_")
        if any(prefix + part in state_dict for part in self._packed_names()):
            is_assigned = local_metadata.get("assign_to_params_buffers", False)
            self._take_stored_format(state_dict, prefix, stored, is_assigned)
        return super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _take_stored_format(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        stored: Mapping[str, Description],
        is_assigned: bool,
    ) -> None:
        """The bytes change along with the format, so that the two never disagree."""
        weights, codes = {}, self._codes()
        can_change = not (self._is_split() or (codes.is_meta and not is_assigned))
        for attribute, form in self._forms.items():
            key, own = prefix + attribute, self._description(attribute)
            format = _state_dict.check_weight(
                state_dict, key, stored.get(key), own, form.packed_rows
            )
            if format != own.format and not can_change:
                name = shown_name(layer_name(key))
                raise ValueError(f"{name} is '{own}', but the state dict has '{stored[key]}'")
            stored_codes, scales = (state_dict[part] for part in part_names(key))
            weights[attribute] = PackedWeight(stored_codes, scales, format, form.in_features)
        if {name: each.format for name, each in weights.items()} != self._formats():
            with torch.inference_mode(False):
                copies = {name: each.copied_to(codes.device) for name, each in weights.items()}
            self._set_weights(copies, self._dtype)

    def __copy__(self) -> Any:
        other = object.__new__(type(self))
        vars(self).setdefault("_copies", WeakSet([self])).add(other)
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop("_copies", None)
        state.pop("_was_trained", None)
        return state | {"_was_trained": True} if self._wants_grad() else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_layout_version"] != core.LAYOUT_VERSION:
            raise ValueError(
                f"the layer was saved with layout {state['_layout_version']}, "
                f"and this release reads layout {core.LAYOUT_VERSION}"
            )
        super().__setstate__(state)
        self._guard_packed_bytes()
        if self._tie is not None:
            self._tie.add(self)


def note_ties(modules: Iterable[nn.Module]) -> None:
    """Lets the layers that share packed parameters find each other, so that a write reaches all."""
    first_holders: dict[int, Holder] = {}
    for layer in modules:
        if isinstance(layer, Holder):
            first = first_holders.setdefault(id(layer._codes()), layer)
            if first._parameters is not layer._parameters:
                tie = first._tie or Tie()
                tie.add(first)
                tie.add(layer)


def as_parameters(weight: PackedWeight) -> PackedWeight:
    if isinstance(weight.codes, nn.Parameter) and isinstance(weight.scales, nn.Parameter):
        return weight
    scales = weight.scales.view(torch.int32)
    return weight._replace(codes=frozen(weight.codes), scales=frozen(scales))


def frozen(tensor: Tensor) -> nn.Parameter:
    return guarded(nn.Parameter(unguarded(tensor), requires_grad=False))


def stock_forward(kind: type[nn.Module]) -> Any:
    """The class's forward, or None if a host has replaced it."""
    is_own = getattr(kind.forward, "__globals__", None) is vars(sys.modules[kind.__module__])
    return kind.forward if is_own else None
