"""Changes a module's class in place, and keeps track of the modules that share its weight."""

from typing import Any
from weakref import WeakSet

from torch import nn

from .._base.interrupts import run_to_the_end

_OWN_ATTRIBUTES = (
    *("format", "_other_formats", "_dtype", "_layout_version", "_was_conv1d"),
    *("_is_weight_initialized", "_was_trained", "_copies", "_tie", "_forms"),
    *("_is_channels_last", "_arguments"),
)


class Tie:
    """The layers that have shared one packed weight, as an embedding and its head do."""

    def __init__(self) -> None:
        self.layers: WeakSet[Any] = WeakSet()

    def __reduce__(self) -> Any:
        """Each layer joins again as it is unpickled, so that a pickle of one has no others."""
        return Tie, ()

    def add(self, layer: nn.Module) -> None:
        vars(layer)["_tie"] = self
        self.layers.add(layer)


def become(
    layer: nn.Module, kind: type[nn.Module], parameters: dict[str, Any], **attributes: Any
) -> None:
    """Changes the object itself, so that its hooks and every reference to it stay good."""

    # Shallow copies share their parameters, and so their fate.
    copies = [*vars(layer).get("_copies", ())]
    layers = [each for each in copies if each._parameters is layer._parameters] or [layer]
    if len(layers) > 1 and "format" in attributes:
        attributes["_copies"] = WeakSet(layers)

    def change() -> None:
        for each in layers:
            for name in _OWN_ATTRIBUTES:
                if name not in attributes:
                    vars(each).pop(name, None)
            vars(each).update(attributes, _parameters=parameters)
            object.__setattr__(each, "__class__", kind)

    run_to_the_end([change])
