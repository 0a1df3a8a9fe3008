"""Where a model keeps its tensors, under the names that a checkpoint uses."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, inference_mode, nn, no_grad, strided

from .._base.description import EXTRA_STATE
from .._base.form import part_name, part_names, weight_name
from .._formats.packed_bytes import PackedBytes
from .._layer.holder import Holder
from .._quantize.ties import declared_ties
from .._weight import FpxWeight
from .contents import attribute_of, join, owner_of


@dataclass(frozen=True, eq=False)
class Place:
    module: nn.Module
    attribute: str
    tensor: Tensor
    is_persistent: bool = True

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.module, Holder) and self.attribute in self.module._attributes


class Places:
    """A shared module or tensor is here under each of its names.

    A quantized layer has its weights like any other, and no codes or scales.

    Hooks can make a state dict differ from the parameters and buffers. `renamed` has its keys for
    the tensors that it has moved, as a wrapper does. `hooked` has its other entries.
    """

    def __init__(self, model: nn.Module) -> None:
        # torch.compile's wrapper gives way to the module inside it, which comes later.
        self.modules = {
            unwrapped(name): module for name, module in model.named_modules(remove_duplicate=False)
        }
        state = {unwrapped(key): value for key, value in model.state_dict(keep_vars=True).items()}
        persistent = {id(value) for value in state.values()}
        packed: dict[int, Tensor] = {}
        own = {id(each): _places_of(each, persistent, packed) for each in self.modules.values()}
        self.tensors = {
            join(name, place.attribute): place
            for name, module in self.modules.items()
            for place in own[id(module)]
        }
        self.extra_states = {
            join(name, "_extra_state"): module
            for name, module in self.modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and not isinstance(module, Holder)
        }

        self.renamed: dict[str, str] = {}
        self.hooked = self._take_ordinary_entries(state)

    def _take_ordinary_entries(self, state: dict[str, Any]) -> dict[str, Any]:
        moved: defaultdict[object, deque[str]] = defaultdict(deque)
        for key, value in state.items():
            if key not in self.tensors and isinstance(value, Tensor):
                moved[identity(value), attribute_of(key)].append(key)
        for name, place in self.tensors.items():
            tensor, attribute = place.tensor, place.attribute
            if place.is_quantized:
                attribute = part_name(attribute, "codes")
                tensor = place.module.get_parameter(attribute)
            key = join(owner_of(name), attribute)
            if key not in state and (keys := moved.get((identity(tensor), attribute))):
                key = keys.popleft()
                self.renamed[name] = join(owner_of(key), place.attribute)
            if key in state and not place.is_persistent:  # A hook has copied it.
                self.tensors[name] = replace(place, is_persistent=True)
            if place.is_quantized:
                for part in (*part_names(place.attribute), EXTRA_STATE):
                    state.pop(join(owner_of(key), part), None)
            elif isinstance(held := state.get(key), Tensor) and identity(held) == identity(tensor):
                del state[key]
        return {key: value for key, value in state.items() if key not in self.extra_states}

    def tied_names(self) -> list[list[str]]:
        """For each distinct tensor, all of its names."""
        declared = {unwrapped(k): unwrapped(v) for k, v in declared_ties(self.modules[""]).items()}
        groups = defaultdict(list)
        for name, place in self.tensors.items():
            source = self.tensors.get(declared.get(name, name), place)
            is_empty = place.tensor.is_meta and source.tensor.is_meta
            groups[identity((source if is_empty else place).tensor)].append(name)
        return list(groups.values())


def _places_of(module: nn.Module, persistent: set[int], packed: dict[int, Tensor]) -> list[Place]:
    """`packed` gives tied layers one weight, by the identity of their codes."""
    parameters: dict[str, Tensor] = dict(module.named_parameters("", False, False))
    for name in module._attributes if isinstance(module, Holder) else ():
        codes, _ = map(parameters.pop, part_names(name))
        if not is_plain(codes):
            raise ValueError("the model is split across ranks; save or load it before that")
        parameters[name] = packed.setdefault(id(codes), getattr(module, name))
    return [Place(module, name, tensor) for name, tensor in parameters.items()] + [
        Place(module, name, tensor, id(tensor) in persistent)
        for name, tensor in module.named_buffers("", False, False)
    ]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    with inference_mode(tensor.is_inference()), no_grad():
        tensor.copy_(values)


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def translate(name: str, names: Mapping[str, str]) -> str:
    """By `Places.renamed` or its inverse. Codes and scales follow their layer's weight."""
    if weight := names.get(weight_name(name) or ""):
        return join(owner_of(weight), attribute_of(name))
    return names.get(name, name)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter, PackedBytes) and tensor.layout == strided


def check_plain(name: str, tensor: Tensor) -> None:
    if not is_plain(tensor) and not isinstance(tensor, FpxWeight):
        kind = type(tensor).__name__ if tensor.layout == strided else tensor.layout
        raise ValueError(
            f"the model's {name} is a {kind}, not a plain tensor. "
            "If another library quantized it, call convert_ first"
        )


def identity(tensor: Tensor) -> object:
    """Equal for two tensors that are the same elements of the same memory."""
    if not is_plain(tensor) or tensor.is_meta or tensor.numel() == 0:
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view
